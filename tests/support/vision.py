"""An image's embeddings from real libmtmd and from transformers, and the logits of text after it."""

import ctypes
import json
import platform
from contextlib import contextmanager

import llama_cpp
import numpy as np
import torch
import transformers
from llama_cpp import mtmd_cpp as mtmd
from llama_cpp._logger import llama_log_callback
from PIL import Image

from fixtures.towers import IMAGE_BREAK, IMAGE_TOKEN
from tests.support.runtime import runtime_context

# ggml rounds a convolution's input to F16, and takes GELU from an F16 table.
F32_GATE = 1e-6
GATES = {"f32": F32_GATE, "f16": 1e-5, "bf16": 2e-3, "q8_0": 5e-3}


def picture(height, width):
    """Smooth enough to survive resizing, and different everywhere."""
    coarse = np.random.default_rng(0).integers(0, 256, (height // 3, width // 3, 3), np.uint8)
    return np.asarray(Image.fromarray(coarse).resize((width, height), Image.Resampling.BILINEAR))


def _fill_new_memory(*, with_zeros):
    """libmtmd clears Pixtral's row breaks by multiplying fresh memory by 0, which keeps any NaN that lay there."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(-6, 255 * with_zeros)  # M_PERTURB, which fills with the byte's complement


@contextmanager
def _tokenised(context, projector, image):
    """libmtmd's context, and the chunk of an image or of a vector of samples."""
    mtmd.mtmd_helper_log_set(llama_log_callback, None)
    params = mtmd.mtmd_context_params_default()
    params.use_gpu = params.warmup = params.print_timings = False
    params.n_threads, params.flash_attn_type = 1, llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED
    vision = mtmd.mtmd_init_from_file(str(projector).encode(), llama_cpp.llama_get_model(context), params)
    assert vision, f"libmtmd cannot load {projector}"
    data, chunks = np.ctypeslib.as_ctypes(image.flatten()), mtmd.mtmd_input_chunks_init()
    if image.ndim == 1:
        bitmap = mtmd.mtmd_bitmap_init_from_audio(len(image), data)
    else:
        bitmap = mtmd.mtmd_bitmap_init(image.shape[1], image.shape[0], data)
    _fill_new_memory(with_zeros=True)
    try:
        marker = mtmd.mtmd_default_marker()
        text = mtmd.mtmd_input_text(text=marker, text_len=len(marker), add_special=False, parse_special=True)
        assert mtmd.mtmd_tokenize(vision, chunks, ctypes.pointer(text), (ctypes.c_void_p * 1)(bitmap), 1) == 0
        found = [mtmd.mtmd_input_chunks_get(chunks, index) for index in range(mtmd.mtmd_input_chunks_size(chunks))]
        (chunk,) = (each for each in found if mtmd.mtmd_input_chunk_get_type(each) != mtmd.MTMD_INPUT_CHUNK_TYPE_TEXT)
        yield vision, chunk
    finally:
        _fill_new_memory(with_zeros=False)
        mtmd.mtmd_input_chunks_free(chunks)
        mtmd.mtmd_bitmap_free(bitmap)
        mtmd.mtmd_free(vision)


def runtime_embeddings(model, projector, image):
    with runtime_context(model, 64) as (context, _), _tokenised(context, projector, image) as (vision, chunk):
        assert mtmd.mtmd_encode_chunk(vision, chunk) == 0
        width = llama_cpp.llama_model_n_embd_inp(llama_cpp.llama_get_model(context))
        shape = (mtmd.mtmd_input_chunk_get_n_tokens(chunk), width)
        return np.ctypeslib.as_array(mtmd.mtmd_get_output_embd(vision), shape).copy()


def runtime_logits_after(model, projector, image, before, after):
    """The logits of the tokens `after`, which follow the tokens `before` and the image."""
    with runtime_context(model, 256) as (context, vocabulary), _tokenised(context, projector, image) as (vision, chunk):

        def decode(ids, start):
            batch = llama_cpp.llama_batch_init(len(ids), 0, 1)
            batch.n_tokens = len(ids)
            for slot, token in enumerate(ids):
                batch.token[slot], batch.pos[slot], batch.logits[slot] = token, start + slot, True
                batch.n_seq_id[slot], batch.seq_id[slot][0] = 1, 0
            assert llama_cpp.llama_decode(context, batch) == 0
            llama_cpp.llama_batch_free(batch)
            return np.ctypeslib.as_array(llama_cpp.llama_get_logits(context), (len(ids), vocabulary)).copy()

        decode(before, 0)
        position = llama_cpp.llama_pos()
        arguments = (vision, context, chunk, len(before), 0, 256, False, ctypes.pointer(position))
        assert mtmd.mtmd_helper_eval_chunk_single(*arguments) == 0
        return decode(after, position.value)


def load_reference(recipe, folder):
    return recipe.text.model_class.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )


def _in_range(image, settings):
    scaled = torch.tensor(image) * settings.get("rescale_factor", 1 / 255)
    return (scaled - torch.tensor(settings.get("image_mean", 0.0))) / torch.tensor(settings.get("image_std", 1.0))


def _kimi_inputs(settings, image):
    """Its processor needs torchvision. It shrinks an image to a budget of patches, and pads it with black."""
    size, (height, width, _) = settings["patch_size"], image.shape
    scale = min(1.0, (settings["max_patches"] / ((height // size) * (width // size))) ** 0.5)
    image = np.asarray(Image.fromarray(image).resize((int(width * scale), int(height * scale)), Image.BICUBIC))
    step = size * settings["merge_size"]
    pixels = _in_range(np.pad(image, [(0, -image.shape[0] % step), (0, -image.shape[1] % step), (0, 0)]), settings)
    patches = pixels.unfold(0, size, size).unfold(1, size, size)
    return {"pixel_values": patches.flatten(0, 1), "image_grid_thw": torch.tensor([[1, *patches.shape[:2]]])}


def _unified_inputs(settings, image):
    """Its processor needs torchvision too. This takes only images that need no resizing."""
    size = settings["patch_size"] * settings["pooling_kernel_size"]
    patches = _in_range(image, settings).unfold(0, size, size).unfold(1, size, size).permute(0, 1, 3, 4, 2)
    places = [[x, y] for y in range(patches.shape[0]) for x in range(patches.shape[1])]
    return {"pixel_values": patches.reshape(1, len(places), -1), "image_position_ids": torch.tensor([places])}


def reference_inputs(recipe, model, image):
    settings, kind = json.loads(json.dumps(recipe.images)), model.config.model_type
    if kind == "kimi_k25":
        return _kimi_inputs(settings, image)
    if kind == "gemma4_unified":
        return _unified_inputs(settings, image)
    if kind == "mistral3":  # as its processor does, so that the patches merge evenly
        settings["patch_size"] *= model.config.spatial_merge_size
    names = {"glm4v_moe": "Glm4v", "glm5_next": "Glm5Next", "gemma4": "Gemma4", "mistral3": "Pixtral"}
    processor = getattr(transformers, f"{names.get(kind, 'Qwen2VL')}ImageProcessorPil")(**settings)
    inputs = dict(processor(images=[Image.fromarray(image)], return_tensors="pt"))
    inputs.pop("num_soft_tokens_per_image", None)
    return inputs


def reference_embeddings(recipe, model, image):
    """A row for each token that the image becomes."""
    inputs = reference_inputs(recipe, model, image)
    with torch.no_grad():
        output = model.model.get_image_features(**inputs, return_dict=True)
        rows = torch.cat([each.flatten(0, -2) if each.ndim > 1 else each[None] for each in output.pooler_output])
        deeper = [
            torch.cat(list(each)) if isinstance(each, tuple | list) else each
            for each in output.get("deepstack_features") or ()
        ]
        rows = torch.cat([rows, *deeper], dim=1)
        if model.config.model_type == "mistral3":  # a token ends each row of the image but the last
            across = int(inputs["image_sizes"][0][1]) // (recipe.vision["patch_size"] * model.config.spatial_merge_size)
            image_break = model.get_input_embeddings().weight[IMAGE_BREAK][None]
            rows = torch.cat([piece for row in rows.split(across) for piece in (row, image_break)][:-1])
    return rows.numpy()


def reference_logits_after(recipe, model, image, before, after, embeddings=None):
    """With `embeddings`, those take the place of what the model's own tower makes of the image."""

    def substitute(module, arguments, output):
        if embeddings is not None:
            output.pooler_output, *deeper = torch.tensor(embeddings).split(output.pooler_output.shape[-1], dim=1)
            output.deepstack_features = deeper

    inputs = reference_inputs(recipe, model, image)
    model.config.image_token_id = IMAGE_TOKEN
    ids = torch.tensor([[*before, *[IMAGE_TOKEN] * (int(inputs["image_grid_thw"].prod()) // 4), *after]])
    with torch.no_grad(), model.model.visual.register_forward_hook(substitute):
        output = model(ids, mm_token_type_ids=(ids == IMAGE_TOKEN).long(), use_cache=False, **inputs)
    return output.logits[0, -len(after) :].numpy()
