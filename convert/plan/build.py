"""From a model and the wishes for one output to a plan: types, names, files and offsets."""

from collections.abc import Sequence

from convert.containers.gguf_packing import pack_entries
from convert.containers.imatrix import Imatrix
from convert.model.model import Loaded, Model
from convert.plan import destination
from convert.plan.importance import imatrix_keys
from convert.plan.lossless import with_scale_factors
from convert.plan.plan import Plan, PlannedTensor
from convert.plan.splits import lay_out
from convert.plan.types import assign_types
from convert.remarks import Remarks
from convert.specs import OutputSpec
from convert.targets.modelfile import modelfile_for
from convert.tensor_types import FILE_TYPES


def build_plan(loaded: Loaded, output: OutputSpec, imatrix: Imatrix | None, remarks: Remarks) -> Plan:
    model, origin = loaded.model, loaded.origin
    tensors, outtype = assign_types(model, output, imatrix, remarks)
    remarks.refuse_if_strict()

    name = destination.default_name(origin.stem, outtype, model.kind)
    if output.folder:
        path = output.folder / name
    else:
        path = destination.output_path(output.outfile, origin.output_folder, name, outtype, remarks)
    if loaded.modelfile_settings is not None:
        modelfile_for(path, loaded.modelfile_settings)  # for its refusals
    files = lay_out(path, _entries(model, outtype, tensors, imatrix), tensors, output.split)
    if 0 < output.split.split_max_size < len(files[0].header):
        remarks.note(f"{files[0].path.name} exceeds --split-max-size: its metadata alone does, and cannot be split")
    inputs = [*origin.inputs, imatrix.file.path] if imatrix else origin.inputs
    destination.check_replaceable([path, *(file.path for file in files)], inputs)
    return Plan(
        path=path,
        files=files,
        weights=with_scale_factors(model.weights),
        source_files=origin.files,
        stamp=f"{origin.stamp} {imatrix.digest if imatrix else None}",
        imatrix_digest=imatrix.digest if imatrix and any(tensor.importance for tensor in tensors) else "",
        architecture=model.architecture,
        outtype=outtype,
    )


def _entries(model: Model, outtype: str, tensors: Sequence[PlannedTensor], imatrix: Imatrix | None) -> list[bytes]:
    return pack_entries(
        {**model.typed_keys, "general.file_type": int(FILE_TYPES[outtype]), **imatrix_keys(imatrix, tensors)}
    )
