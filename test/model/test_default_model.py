"""The default model's optimizations must not change the results of the authors' network."""

import json

import pytest
import torch
import transformers
from safetensors.torch import save_file

from chronos_policy_ros.config.model import EncoderShape, NetworkShape
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.model import diffusion
from chronos_policy_ros.model.policy import PolicyNetwork
from chronos_policy_ros.model.torch_backend import load_policy
from chronos_policy_ros.model.transformer import Observation
from chronos_policy_ros.model.vision.backbones import build_encoder
from chronos_policy_ros.model.vision.base import IMAGENET_MEAN, IMAGENET_STD
from chronos_policy_ros.model.vision.spatial_softmax import ResNetStages
from chronos_policy_ros.runtime.bundle.bundle import Bundle
from fixtures.support import MODEL

SHAPE = NetworkShape(
    action_dim=3,
    proprio_dims={"arm": 3},
    cameras=("camera",),
    feature_dim=12,
    patch_grid=1,
    dim=32,
    layers=2,
    heads=2,
    rotary_pairs=4,
    actions_per_token=4,
    states_see_actions=False,
    noise_scale=0.3,
    step_spacing="trailing",
)


def make_request(shape):
    torch.manual_seed(0)
    valid = torch.tensor([[False, True], [True, True]])
    observed = {
        name: Observation(torch.randn(2, 2, *shape.get_value_shape(name)), -torch.rand(2, 2), valid)
        for name in shape.inputs
    }
    return PolicyNetwork(shape, []), observed, 0.05 * torch.arange(16.0).expand(2, -1)


@pytest.mark.parametrize("trends", [False, True])
@pytest.mark.parametrize("encoding", ["time", "addtime", "index"])
def test_batched_noise_samples_match_separate_inference(encoding, trends):
    changes = {"positional_encoding": encoding, "trends": trends}
    policy, observed, times_s = make_request(SHAPE.model_copy(update=changes))
    noisy, steps = torch.randn(2, 3, 16, 3), torch.tensor([2, 11, 23])
    context = policy.build_context(observed, times_s, noise_samples=3)
    batched = policy.network(context, noisy.flatten(1, 2), steps.expand(2, -1))
    assert batched.requires_grad
    with torch.no_grad():
        context = policy.build_context(observed, times_s)
        separate = [policy.network(context, noisy[:, index], steps[[index]]) for index in range(3)]
    assert torch.allclose(batched, torch.cat(separate, dim=1), atol=1e-5)


@torch.no_grad()
@pytest.mark.parametrize("trends", [False, True])
def test_prediction_depends_only_on_relative_times(trends):
    policy, observed, times_s = make_request(SHAPE.model_copy(update={"trends": trends}))
    noise = torch.randn(2, 16, 3)
    shifted = {name: item._replace(times_s=item.times_s + 0.3) for name, item in observed.items()}
    chunk = policy.predict(observed, times_s, noise)
    assert torch.allclose(chunk, policy.predict(shifted, times_s + 0.3, noise), atol=1e-5)
    assert not torch.allclose(chunk, policy.predict(observed, times_s + 0.3, noise), atol=1e-4)


@torch.no_grad()
@pytest.mark.parametrize("encoding", ["time", "addtime", "index"])
def test_merged_token_uses_every_sample_unless_all_are_masked(encoding):
    changes = {"observation_horizons": {"arm": 8}, "samples_per_token": {"arm": 4}}
    _, observed, times_s = make_request(SHAPE)
    policy = PolicyNetwork(SHAPE.model_copy(update=changes | {"positional_encoding": encoding}), [])
    values, noise = torch.randn(2, 8, 3), torch.randn(2, 16, 3)
    valid = torch.tensor([[False] * 4 + [False, True, False, True]] * 2)

    def predict_chunk(samples):
        arm = Observation(samples, 0.01 * torch.arange(-8.0, 0).expand(2, -1), valid)
        return policy.predict(observed | {"arm": arm}, times_s, noise)

    expected = predict_chunk(values)
    for slot in range(8):
        changed = values.clone()
        changed[:, slot] += 10
        assert torch.equal(predict_chunk(changed), expected) == (slot < 4)


@torch.no_grad()
@pytest.mark.parametrize("encoding", ["time", "index"])
def test_velocity_features_ignore_masked_samples_and_untimed_times(encoding):
    shape = SHAPE.model_copy(update={"positional_encoding": encoding, "trends": True})
    policy, observed, times_s = make_request(shape)
    noise = torch.randn(2, 16, 3)
    chunk = policy.predict(observed, times_s, noise)

    def perturb_older(field):
        changed = {}
        for name, item in observed.items():
            tensor = getattr(item, field).clone()
            tensor[:, 0] -= 1
            changed[name] = item._replace(**{field: tensor})
        actual = policy.predict(changed, times_s, noise)
        return [not torch.allclose(*pair, atol=1e-6) for pair in zip(actual, chunk, strict=True)]

    # The older samples are masked in the first request only.
    assert perturb_older("values") == [False, True]
    assert perturb_older("times_s") == [False, encoding == "time"]


def test_sampling_with_an_oracle_follows_the_training_noise_schedule():
    clean, noise = torch.linspace(-0.9, 0.9, 48).reshape(1, 16, 3), torch.randn(1, 16, 3)
    alpha_bars = diffusion.compute_alpha_bars(SHAPE.num_train_timesteps)

    def run_oracle(context, noisy, index):
        alpha_bar = alpha_bars[int(index)]
        expected = alpha_bar**0.5 * clean / SHAPE.noise_scale + (1 - alpha_bar) ** 0.5 * noise
        assert torch.allclose(noisy, expected, atol=0.02)
        return clean / SHAPE.noise_scale

    run_oracle.shape = SHAPE
    chunk = noise
    for step in diffusion.build_sampling_schedule(SHAPE):
        chunk = diffusion.denoise(run_oracle, None, chunk, step)
    assert torch.allclose(chunk, clean, atol=1e-5)


@torch.no_grad()
@pytest.mark.parametrize("size", [(2, 48, 48), (2, 37, 50), (12, 37, 50)])
def test_loaded_stages_match_the_transformers_resnet(tmp_path, size):
    torch.manual_seed(0)
    config = transformers.ResNetConfig(hidden_sizes=[64, 128], depths=[2, 2], layer_type="basic")
    reference = transformers.ResNetModel(config)
    reference(torch.randn(4, 3, 32, 32))  # Initializes the batch norm statistics.
    reference.eval().save_pretrained(tmp_path)
    stages = ResNetStages()
    stages.load_pretrained(str(tmp_path))
    pixels = 255 * torch.rand(*size, 3)
    image = (pixels / 255 - torch.tensor(IMAGENET_MEAN)) / torch.tensor(IMAGENET_STD)
    expected = reference(image.permute(0, 3, 1, 2)).last_hidden_state.permute(0, 2, 3, 1)
    assert torch.allclose(stages(pixels), expected, atol=1e-3)


def test_directory_without_a_resnet_raises_a_chronos_error(tmp_path):
    with pytest.raises(ChronosError, match="Cannot load the image encoder"):
        ResNetStages().load_pretrained(str(tmp_path))
    save_file({"other": torch.zeros(1)}, tmp_path / "model.safetensors")
    with pytest.raises(ChronosError, match="is not a ResNet-18"):
        ResNetStages().load_pretrained(str(tmp_path))


def test_pretrained_siglip_encoder_has_no_pooling_head_and_rebuilds_from_its_config(tmp_path):
    config = transformers.SiglipVisionConfig(
        hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2
    )
    transformers.SiglipVisionModel(config).save_pretrained(tmp_path)
    shape = EncoderShape(kind="siglip2", pretrained=str(tmp_path))
    encoder = build_encoder(shape, (32, 32))
    assert not [key for key in encoder.state_dict() if ".head." in key]
    rebuilt = build_encoder(encoder.complete_shape(shape), (32, 32))
    assert rebuilt.state_dict().keys() == encoder.state_dict().keys()


@pytest.mark.parametrize("key", ["attn_implementation", "_attn_implementation_internal"])
def test_encoder_config_cannot_select_an_implementation(tmp_path, key):
    config = {"hidden_size": 12, "intermediate_size": 8, "num_hidden_layers": 1, key: "eager"}
    transformers.SiglipVisionModel(transformers.SiglipVisionConfig(**config)).save_pretrained(
        tmp_path
    )
    (tmp_path / "config.json").write_text(json.dumps(config))
    for source in ({"config": config}, {"pretrained": str(tmp_path)}):
        encoder = build_encoder(EncoderShape(kind="siglip2", **source), (32, 32))
        assert encoder.feature_dim == 12
        assert encoder.vision.config._attn_implementation == "sdpa"


def test_bundle_without_encoder_config_is_refused_before_loading_pretrained(tmp_path):
    shape = EncoderShape(kind="siglip2", pretrained=str(tmp_path))
    manifest = Bundle.open(MODEL).manifest.model_copy(update={"encoder": shape})
    with pytest.raises(ChronosError, match=r"manifest\.json is missing or damaged"):
        load_policy(Bundle(MODEL, manifest))
