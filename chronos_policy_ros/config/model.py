"""The sizes and options of a network and its image encoder."""

from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from chronos_policy_ros.config.base import Section

Size = Annotated[int, Field(ge=1, le=65536)]


def rename_train_steps(data: Any) -> Any:
    """Map `train_steps`, which older bundles and the authors' checkpoints store, to its new key."""
    if not isinstance(data, dict):
        return data
    return {"num_train_timesteps" if key == "train_steps" else key: data[key] for key in data}


class NetworkShape(Section):
    """The defaults describe the authors' network, and their checkpoints use the same keys."""

    action_dim: Size
    proprio_dims: Annotated[dict[str, Size], Field(min_length=1)]
    cameras: Annotated[tuple[str, ...], Field(min_length=1)]
    observation_horizons: dict[str, Size] = {}
    feature_dim: Size = 768
    patch_grid: Size = 16
    horizon: Annotated[Size, Field(ge=2)] = 16
    dim: Size = 512
    layers: Annotated[Size, Field(le=256)] = 16
    heads: Size = 8
    rotary_pairs: Size = 16
    num_train_timesteps: Size = 24
    inference_steps: Size = 8
    step_spacing: Literal["leading", "trailing"] = "leading"
    positional_encoding: Literal["time", "addtime", "index"] = "time"
    diffusion_conditioning: Literal["additive", "token"] = "additive"
    use_validity_masks: bool = True
    mask_self_attention: bool = True
    actions_per_token: Size = 1
    """Consecutive actions that share a token, which has the time of the first."""
    samples_per_token: dict[str, Size] = {}
    """For a state input, consecutive samples that share a token, which has the time of the last."""
    states_see_actions: bool = True
    """Without this, training can denoise several chunks beside one set of state tokens."""
    noise_scale: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The standard deviation of the diffusion noise, in normalized units."""
    trends: bool = False
    """Whether action tokens get velocity features of the inputs. It needs one token per image."""

    @property
    def inputs(self) -> tuple[str, ...]:
        return (*self.cameras, *self.proprio_dims)

    @property
    def velocity_inputs(self) -> tuple[str, ...]:
        """The inputs that get velocity features: all but forces, whose changes are mostly noise."""
        return tuple(name for name in self.inputs if name not in self.samples_per_token)

    @property
    def action_token_count(self) -> int:
        return self.horizon // self.actions_per_token

    def get_slot_count(self, name: str) -> int:
        """Return how many samples of the input `name` the network sees."""
        return self.observation_horizons.get(name, 2)

    def get_samples_per_token(self, name: str) -> int:
        return self.samples_per_token.get(name, 1)

    def get_value_shape(self, name: str) -> tuple[int, ...]:
        if name in self.cameras:
            return self.patch_grid**2, self.feature_dim
        return (self.proprio_dims[name],)

    @model_validator(mode="before")
    @classmethod
    def _read_stored_keys(cls, data: Any) -> Any:
        return rename_train_steps(data)

    @model_validator(mode="after")
    def _validate_sizes(self) -> "NetworkShape":
        if self.dim % self.heads or self.dim % 4:
            raise ValueError("`dim` must be a multiple of `heads` and of 4.")
        if self.horizon % self.actions_per_token:
            raise ValueError("`horizon` must be a multiple of `actions_per_token`.")
        if any(self.get_slot_count(name) % count for name, count in self.samples_per_token.items()):
            raise ValueError("an input's samples must be a multiple of its `samples_per_token`.")
        if self.trends and self.patch_grid > 1:
            raise ValueError("`trends` needs the `landmarks` encoder.")
        if self.inference_steps > self.num_train_timesteps:
            raise ValueError("`inference_steps` must not exceed `num_train_timesteps`.")
        if self.positional_encoding == "time" and 2 * self.rotary_pairs > self.dim // self.heads:
            raise ValueError("`rotary_pairs` must be at most half of `dim` / `heads`.")
        if self.positional_encoding != "index" and self.diffusion_conditioning != "additive":
            raise ValueError("time encoding needs `diffusion_conditioning` additive.")
        return self


class EncoderShape(Section):
    kind: Literal["landmarks", "keypoints", "resnet18", "siglip2"]
    pretrained: str | None = None
    keypoints: Size = 16
    hues: Annotated[int, Field(ge=0, le=64)] = 0
    """The number of hue bins for which a `landmarks` encoder also predicts a keypoint."""
    config: dict[str, Any] | None = None
    """A pretrained encoder's architecture, so that a bundle opens with no download."""

    @property
    def is_shared(self) -> bool:
        """Whether all cameras use one encoder. Otherwise each has its own."""
        return self.kind in ("resnet18", "siglip2")
