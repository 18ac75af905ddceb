"""A clear error for each attribute that PyTorch's Tensor has and ours lacks.

A `__getattr__` would need no list, but Python then takes a slower path for every attribute of every
tensor. So each name has a descriptor that raises.
"""

from typing import Any

from ..errors import make_missing_name_error

_NAMES = """
H absolute addbmm addmv addr adjoint aminmax angle apply arccos arccosh arcsin arcsinh arctan
arctan2 arctanh as_strided as_strided_scatter as_subclass baddbmm bfloat16 cauchy ccol_indices
cdouble cfloat chalf char cholesky cholesky_inverse cholesky_solve coalesce col_indices conj
conj_physical const_data_ptr cross crow_indices deg2rad dense_dim dequantize diagflat
diagonal_scatter dim_order divide dsplit eig erfc erfinv fix fliplr flipud float_power fmax fmin
frac frexp gcd geometric geqrf ger get_device grad_dtype greater greater_equal half hardshrink
hash_tensor heaviside hsplit hypot i0 igamma igammac imag index index_copy index_fill
index_put index_reduce indices inner int_repr ipu is_coalesced is_conj is_distributed is_inference
is_ipu is_maia is_meta is_mkldnn is_mps is_mtia is_neg is_nested is_nonzero is_pinned is_quantized
is_same_size is_set_to is_shared is_signed is_sparse_csr is_vulkan is_xla is_xpu isneginf isposinf
isreal istft kron kthvalue lcm ldexp less less_equal log_normal logaddexp2 lstsq lu
lu_solve mH map map2 masked_scatter matrix_exp matrix_power module_load moveaxis movedim msort
mtia multiply mvlgamma name nanmean nanmedian nanquantile nansum narrow_copy negative
new_empty_strided nextafter nonzero_static not_equal orgqr ormqr output_nr pinverse polygamma
positive prelu put q_per_channel_axis q_per_channel_scales q_per_channel_zero_points q_scale
q_zero_point qr qscheme rad2deg real record_stream register_post_accumulate_grad_hook reinforce
renorm resize resize_as resize_as_sparse resolve_conj resolve_neg rot90 row_indices select_scatter
set sgn share_memory short signbit sinc slice_inverse slice_scatter slogdet smm solve sparse_dim
sparse_mask sparse_resize sparse_resize_and_clear split_with_sizes sspaddmm stft storage_type
subtract svd swapdims symeig take tensor_split to_dense to_mkldnn to_padded_tensor to_sparse
to_sparse_bsc to_sparse_bsr to_sparse_coo to_sparse_csc to_sparse_csr triangular_solve true_divide
unique_consecutive unsafe_chunk unsafe_split unsafe_split_with_sizes untyped_storage values vdot
volatile vsplit xpu
"""
# The in-place forms that are missing for implemented methods.
_IN_PLACE_NAMES = """
acosh_ asinh_ bitwise_and_ bitwise_left_shift_ bitwise_not_ bitwise_or_ bitwise_right_shift_
bitwise_xor_ copysign_ digamma_ exp2_ lgamma_ xlogy_
"""


class UnsupportedAttribute:
    """An attribute that PyTorch's class has. A subclass or an instance may still define it."""

    def __init__(self, title: str, name: str) -> None:
        self.title, self.name = title, name

    def __get__(self, instance: Any, owner: Any = None) -> None:
        raise make_missing_name_error(self.title, self.name)


class UnsupportedMethods:
    """The last of Tensor's bases, so that an implemented method takes precedence."""

    def __dir__(self) -> list[str]:
        return [
            name for name in super().__dir__() if hasattr(type(self), name) or name in vars(self)
        ]


for _name in (*_NAMES.split(), *(name + "_" for name in _NAMES.split()), *_IN_PLACE_NAMES.split()):
    setattr(UnsupportedMethods, _name, UnsupportedAttribute("Tensor", _name))
