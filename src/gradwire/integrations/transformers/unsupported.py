"""The settings of a `Trainer` under which its examples cannot be followed."""

from typing import Any

from gradwire.core.errors import RoutingError
from gradwire.integrations.route_sources import unsupported_parallelism
from gradwire.torch_compat.hf_trainer import attention_implementation


def check_settings(trainer: Any) -> None:
    """Refuse those that are known before training starts."""
    if trainer.args.use_liger_kernel:
        raise RoutingError(
            "Routing cannot follow use_liger_kernel=True: some of those kernels overwrite their "
            "arguments. Set use_liger_kernel=False."
        )
    if trainer.args.n_gpu > 1:
        raise unsupported_parallelism("nn.DataParallel")
    if trainer.is_fsdp_enabled and trainer.accelerator.state.fsdp_plugin.fsdp_version == 1:
        raise unsupported_parallelism("FSDP1")


def check_attention(model: Any) -> None:
    """Refuse packing under an attention whose mask routing cannot read."""
    if (name := attention_implementation(model)) not in (None, "sdpa"):
        raise RoutingError(
            f"Routing cannot check that attn_implementation={name!r} keeps packed documents apart. "
            "Load the model with attn_implementation='sdpa'."
        )


def balancing_advice(trainer: Any) -> str:
    """Name the setting that adds a mixture's balancing loss, if the model is a mixture."""
    text_config = getattr(getattr(trainer.model, "config", None), "get_text_config", None)
    if text_config is None or not hasattr(text_config(), "output_router_logits"):
        return ""
    if hasattr(trainer.args, "router_aux_loss_coef"):
        setting = f"router_aux_loss_coef=0 in the {type(trainer.args).__name__}"
    else:
        setting = "output_router_logits=False or router_aux_loss_coef=0 in the model's config"
    return f"To leave the mixture's balancing loss out, set {setting}."
