"""Calls that read no values into another tensor, so that there is nothing to follow."""

from gradwire.routing.follow.pointwise import BLANK

_NAMES = """
    _backward_hooks _base _cdata _grad _is_view _post_accumulate_grad_hooks _set_grad_enabled
    _set_view_replay_enabled _version allclose backward deepcopy device dim dim_order dtype
    element_size equal format get_device grad grad_dtype grad_fn hash is_complex is_conj
    is_contiguous is_cpu is_cuda is_floating_point is_inference is_leaf is_meta is_mkldnn is_mps
    is_neg is_nested is_pinned is_quantized is_same_size is_set_to is_shared is_signed is_sparse
    is_sparse_csr is_tensor is_xla is_xpu itemsize layout len name names nbytes ndim ndimension
    nelement numel output_nr record_stream reduce_ex register_post_accumulate_grad_hook repr
    requires_grad requires_grad_ result_type retains_grad set._backward_hooks set._grad set.grad
    set.requires_grad shape share_memory_ size storage_offset stride untyped_storage
"""
INERT = frozenset([*_NAMES.split(), *(BLANK - {"empty_like"})])
