"""Other libraries' ways of storing a model, each undone into the tensors that transformers saves."""

from collections.abc import Mapping

from arch.repack import Repacker

# By transformers' name: how to make that tensor. The stored tensors that it is made from are used up.
Restored = Mapping[str, Repacker]
