"""The denoising network: self-attention over states and actions, cross-attention to images."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from chronos_policy_ros.config.model import NetworkShape
from chronos_policy_ros.model.blocks import Block, Mish, Mlp, RmsNorm, TokenEncoding, make_projector
from chronos_policy_ros.model.time_encoding import AddedTime, Rope
from chronos_policy_ros.model.velocity_features import VelocityFeatures

_ARM_NUMBER_PATTERNS = (r"(?:^|_)shoulder_?camera_?(\d+)(?:_|$)", r"(?:^|_)robot_?(\d+)(?:_|$)")


def _get_group_key(name: str) -> tuple[int, int, str]:
    """Return a key that sorts groups in the embedding's row order: global, arms, others."""
    name = re.sub(r"[^a-z0-9]+", "_", name.lower()).strip("_")
    if re.search(r"agentview|(^|_)global(view|camera)?(_|$)", name):
        return 0, 0, ""
    for number, hand in enumerate(("right_hand", "left_hand")):
        if hand in name:
            return 1, number, ""
    for pattern in _ARM_NUMBER_PATTERNS:
        if match := re.search(pattern, name):
            return 1, int(match[1]), ""
    return 2, 0, name


def assign_group_rows(names: Sequence[str]) -> dict[str, int]:
    """Return each stream's row in the group embedding."""
    groups = sorted({_get_group_key(name) for name in names})
    return {name: groups.index(_get_group_key(name)) for name in names}


_STATE_ROLE = 1
_ACTION_ROLE = 2
_IMAGE_ROLE = 3
_MASK_BIAS = -1e4


class Observation(NamedTuple):
    values: Tensor
    """[batch, slots, width], or [batch, slots, patches, features] for a camera."""
    times_s: Tensor
    valid: Tensor

    def replace_values(self, values: Tensor) -> "Observation":
        """Like `_replace`, which torch 2.9 cannot compile."""
        return Observation(values, self.times_s, self.valid)


class DenoisingContext(NamedTuple):
    """The tensors that all denoising steps of a request share."""

    states: Tensor
    action_position: Tensor
    encoding: TokenEncoding
    memories: list[tuple[Tensor, Tensor]]
    image_encoding: TokenEncoding
    has_image: Tensor
    """0 where no frame of any camera is valid, else 1."""


def _make_table(rows: int, width: int) -> nn.Parameter:
    return nn.Parameter(0.02 * torch.randn(1, rows, width))


def _merge_slots(state: Observation, samples: int) -> Observation:
    """Concatenate consecutive slots. A masked slot repeats a sample, so it is kept."""
    if samples == 1:
        return state
    batch, slots, width = state.values.shape
    values = state.values.reshape(batch, slots // samples, samples * width)
    valid = state.valid.float().reshape(batch, slots // samples, samples).sum(dim=-1) > 0
    return Observation(values, state.times_s[:, samples - 1 :: samples], valid)


class Transformer(nn.Module):
    """Estimates clean actions from noisy ones.

    Attribute names are those of the authors' checkpoints, below their `model.` prefix.
    """

    _step_features: Tensor

    def __init__(self, shape: NetworkShape) -> None:
        super().__init__()
        self.shape = shape
        width = shape.dim
        token_actions = shape.actions_per_token * shape.action_dim
        self.proprio = nn.ModuleList(
            nn.Linear(size * shape.get_samples_per_token(name), shape.feature_dim)
            for name, size in shape.proprio_dims.items()
        )
        self.proprio_projector = make_projector(shape.feature_dim, width)
        self.image_projector = make_projector(shape.feature_dim, width)
        self.action_projector = make_projector(token_actions, width)
        self.diffusion_step = nn.Sequential(
            nn.Identity(), nn.Linear(width, 4 * width), Mish(), nn.Linear(4 * width, width)
        )
        self.mask_token = _make_table(1, width)
        self.blocks = nn.ModuleList(Block(width, shape.heads) for _ in range(shape.layers))
        self.final_norm = RmsNorm(width)
        self.final = Mlp(width, token_actions, "tanh")

        self._is_timed = shape.positional_encoding != "index"
        rotary = shape.positional_encoding == "time"
        self.rope = Rope(shape.rotary_pairs, width // shape.heads) if rotary else None
        self.added_time = AddedTime(width) if self._is_timed and not rotary else None
        self._step_tokens = 1 if shape.diffusion_conditioning == "token" else 0
        patches = shape.patch_grid**2
        if self._is_timed:
            self._groups = assign_group_rows(shape.inputs)
            self.role = _make_table(5, width)
            self.spatial = _make_table(patches, width)
            self.arm = _make_table(max(self._groups.values()) + 1, width)
            self.proprio_source = _make_table(len(shape.proprio_dims), width)
            self.camera_source = _make_table(len(shape.cameras), width)
            grouped = shape.actions_per_token > 1
            self.action_order = _make_table(shape.action_token_count, width) if grouped else None
        else:
            states = sum(
                shape.get_slot_count(n) // shape.get_samples_per_token(n)
                for n in shape.proprio_dims
            )
            token_count = self._step_tokens + states + shape.action_token_count
            self.input_position = _make_table(token_count, width)
            self.image_position = _make_table(
                patches * sum(map(shape.get_slot_count, shape.cameras)), width
            )
        self.trends = VelocityFeatures(shape) if shape.trends else None
        rates = torch.exp(torch.arange(width // 2) * (-math.log(10000) / (width // 2 - 1)))
        angles = torch.arange(shape.num_train_timesteps)[:, None] * rates
        features = torch.cat([angles.sin(), angles.cos()], dim=1)
        self.register_buffer("_step_features", features, persistent=False)

    def project_frames(self, camera: str, features: Tensor) -> list[Tensor]:
        """Run the time-independent projections on [batch, slots, patches, features].

        Tokens are on axis -2. With rotary time the results are each block's keys and values, so
        a frame that serves several requests is projected once. With velocity features, the
        unprojected features come last.
        """
        tokens = self.image_projector(features)
        if self._is_timed:
            index = self.shape.cameras.index(camera)
            source = self._embed_source(self.camera_source, index, camera, _IMAGE_ROLE)
            tokens = tokens + (self.spatial + source)
        tokens = tokens.flatten(1, 2)
        parts = [tokens]
        if self.rope:
            memories = (block.cross_attn.project_kv(tokens) for block in self._get_blocks())
            parts = [part for memory in memories for part in memory]
        if self.trends:
            parts.append(features.flatten(1, 2))
        return parts

    def build_context(
        self,
        observed: Mapping[str, Observation],
        frames: Sequence[Sequence[Tensor]],
        action_times_s: Tensor,
        noise_samples: int = 1,
    ) -> DenoisingContext:
        """Compute the tensors that a request's denoising steps share.

        `frames` holds results of `project_frames`, ordered by camera and slot. Each request has
        `noise_samples` chunks, which do not attend to each other.
        """
        shape = self.shape
        if not shape.use_validity_masks:
            observed = {
                name: Observation(item.values, item.times_s, torch.ones_like(item.valid))
                for name, item in observed.items()
            }
        states = [
            _merge_slots(observed[n], shape.get_samples_per_token(n)) for n in shape.proprio_dims
        ]
        cameras = [observed[name] for name in shape.cameras]
        token_times_s = action_times_s[:, :: shape.actions_per_token].repeat(1, noise_samples)
        action_valid = torch.ones_like(token_times_s, dtype=torch.bool)
        step_valid = action_valid[:, : self._step_tokens]
        valid = torch.cat([step_valid, *(state.valid for state in states), action_valid], dim=1)
        times_s = torch.cat([*(state.times_s for state in states), token_times_s], dim=1)
        encoding = self._make_encoding(times_s, valid if shape.mask_self_attention else None)
        if not shape.states_see_actions:
            encoding = self._mask_other_chunks(encoding, valid, noise_samples)

        visible = self._repeat_per_patch([camera.valid for camera in cameras])
        frame_times_s = self._repeat_per_patch([camera.times_s for camera in cameras])
        image_encoding = self._make_encoding(frame_times_s, visible)
        parts = [torch.cat(tensors, dim=-2) for tensors in zip(*frames, strict=True)]
        features = parts.pop() if self.trends else None
        memories = self._build_memories(parts, frame_times_s, image_encoding)
        # Not a maximum, for which ONNX Runtime 1.23 has no CUDA kernel.
        has_image = visible.float().sum(dim=1).clamp(max=1)[:, None, None]

        first_action = times_s.shape[1] - token_times_s.shape[1]
        position = self._embed_positions(times_s[:, : first_action + shape.action_token_count])
        state_tokens = self._embed_states(states) + position[:, :first_action]
        action_position = position[:, first_action:]
        if self._is_timed:
            action_position = action_position + self.role[:, _ACTION_ROLE]
            if self.action_order is not None:
                action_position = action_position + self.action_order
        if self.trends and features is not None:
            samples = self._insert_features(observed, features)
            velocities = self.trends(samples, token_times_s[:, : shape.action_token_count])
            action_position = action_position + velocities
        return DenoisingContext(
            state_tokens, action_position, encoding, memories, image_encoding, has_image
        )

    def forward(self, context: DenoisingContext, noisy: Tensor, step: Tensor) -> Tensor:
        """Estimate clean actions from `noisy`, [batch, noise samples x horizon, width]."""
        batch, _, action_dim = noisy.shape
        width = self.shape.dim
        grouped = noisy.reshape(batch, -1, self.shape.actions_per_token * action_dim)
        actions = self.action_projector(grouped).reshape(
            batch, -1, self.shape.action_token_count, width
        )
        actions = actions + context.action_position[:, None]
        embedding = self._embed_step(step)
        if self._step_tokens:
            token = (embedding + self.input_position[:, :1]).expand(batch, -1, -1)
            x = torch.cat([token, context.states, actions.flatten(1, 2)], dim=1)
        else:
            x = torch.cat([context.states, (actions + embedding[:, :, None]).flatten(1, 2)], dim=1)
        for block, memory in zip(self.blocks, context.memories, strict=True):
            x = block(x, context.encoding, memory, context.image_encoding, context.has_image)
        estimate: Tensor = self.final(self.final_norm(x[:, -grouped.shape[1] :]))
        return estimate.float().reshape(noisy.shape)

    def _embed_step(self, step: Tensor) -> Tensor:
        """Return [batch, noise samples, width] in training, or [1, 1, width] for one step."""
        embedding: Tensor
        if step.dim() == 2:
            embedding = functional.embedding(step, self.diffusion_step(self._step_features))
        else:
            # With a token axis this exports without Gemm, whose shared weights ONNX Runtime 1.23
            # quantizes wrongly.
            embedding = self.diffusion_step(self._step_features[step][:, None])
        return embedding

    def _mask_other_chunks(
        self, encoding: TokenEncoding, valid: Tensor, noise_samples: int
    ) -> TokenEncoding:
        """Mask attention so that an action token is visible only within its own chunk."""
        tokens = self.shape.action_token_count
        # The index among the action tokens, which is negative for a state token.
        index = torch.arange(-valid.shape[1], 0, device=valid.device) + noise_samples * tokens
        chunk = torch.where(index < 0, -1, index // tokens)
        bias = torch.where((chunk < 0) | (chunk == chunk[:, None]), 0.0, _MASK_BIAS)
        if encoding.bias is not None:
            bias = encoding.bias + bias
        return TokenEncoding(encoding.rotation, bias)

    def _get_blocks(self) -> list[Block]:
        return [block for block in self.blocks if isinstance(block, Block)]

    def _repeat_per_patch(self, per_frame: list[Tensor]) -> Tensor:
        """Concatenate the cameras' [batch, slots] tensors, and repeat each value per patch."""
        joined = torch.cat(per_frame, dim=1)[..., None]
        return joined.expand(-1, -1, self.shape.patch_grid**2).flatten(1)

    def _insert_features(
        self, observed: Mapping[str, Observation], features: Tensor
    ) -> dict[str, Observation]:
        """Return `observed` in float32, with `features` split among the cameras as their values."""
        cameras = self.shape.cameras
        values = {name: item.values for name, item in observed.items()}
        per_camera = torch.split(
            features, [self.shape.get_slot_count(name) for name in cameras], dim=1
        )
        values.update(zip(cameras, per_camera, strict=True))
        return {name: item.replace_values(values[name].float()) for name, item in observed.items()}

    def _build_memories(
        self, parts: Sequence[Tensor], times_s: Tensor, image_encoding: TokenEncoding
    ) -> list[tuple[Tensor, Tensor]]:
        """Return each block's keys and values for all frames, with positions applied."""
        if self.rope is not None:
            keys = [image_encoding.rotate(key) for key in parts[::2]]
            return list(zip(keys, parts[1::2], strict=True))
        position = self.added_time(times_s) if self.added_time else self.image_position
        return [block.cross_attn.project_kv(parts[0] + position) for block in self._get_blocks()]

    def _embed_positions(self, times_s: Tensor) -> Tensor:
        """Return the embedding to add to state and action tokens. Rotary time adds zero."""
        if not self._is_timed:
            return self.input_position[:, self._step_tokens :]
        if self.added_time:
            embedding: Tensor = self.added_time(times_s)
            return embedding
        return torch.zeros_like(times_s)[..., None]

    def _make_encoding(self, times_s: Tensor, valid: Tensor | None) -> TokenEncoding:
        bias = None if valid is None else torch.where(valid, 0.0, _MASK_BIAS)[:, None, None, :]
        return TokenEncoding(self.rope(times_s) if self.rope else None, bias)

    def _embed_source(self, table: Tensor, index: int, name: str, role: int) -> Tensor:
        return table[:, index] + self.arm[:, self._groups[name]] + self.role[:, role]

    def _embed_states(self, states: list[Observation]) -> Tensor:
        tokens = []
        for index, (name, state) in enumerate(zip(self.shape.proprio_dims, states, strict=True)):
            token = self.proprio_projector(self.proprio[index](state.values))
            token = torch.where(state.valid[..., None], token, self.mask_token)
            if self._is_timed:
                token = token + self._embed_source(self.proprio_source, index, name, _STATE_ROLE)
            tokens.append(token)
        return torch.cat(tokens, dim=1)
