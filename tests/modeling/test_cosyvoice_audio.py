"""The flow, the vocoder and CosyVoice3's language model against upstream's numbers."""

import json
from dataclasses import replace
from functools import partial

import pytest
import soundfile
import torch
from safetensors.torch import load_file

from inference import vocoding
from inference.cosyvoice.decoding import Request, generate, generate_many
from inference.cosyvoice.flow_sampling import make_mels, noise_table, stream_mel
from inference.cosyvoice.renderer import Renderer
from inference.cosyvoice.synthesis import without_long_silences
from modeling.cosyvoice import official
from modeling.cosyvoice.config import COSYVOICE3_TOKENIZER, CosyVoiceConfig, Sampling
from modeling.cosyvoice.flow.config import COSYVOICE3, FlowConfig, mel_scale
from modeling.cosyvoice.flow.model import Flow
from modeling.cosyvoice.flow.prompt import FlowPrompt
from modeling.cosyvoice.folder import CosyVoiceFolder
from modeling.cosyvoice.layout import allows_bistream, lay_out, pack
from modeling.cosyvoice.model import CosyVoiceLM
from modeling.cosyvoice.parts import Parts
from modeling.cosyvoice.speakers import filter_bank
from modeling.cosyvoice.text_tokenizer import COSYVOICE3_SPECIAL_TOKENS, encode_text
from modeling.hift import files, losses
from modeling.hift.config import HiftConfig
from modeling.hift.discriminators import Discriminators
from modeling.hift.generator import Hift
from modeling.hift.source import frame_cycles, source_noise
from modeling.recomputing import set_recomputing
from modeling.resampling import sinc_resample
from scripts import train_cosyvoice, train_cosyvoice_flow, train_vocoder
from tests.launching import AUDIO_GOLDEN, ROWS

EXPECTED = json.loads((AUDIO_GOLDEN / "expected.json").read_text())


def golden(name):
    return {key: value.float() if value.is_floating_point() else value for key, value in load_file(name).items()}


def assert_near(actual, expected, tolerance):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)


def gradient_norm(module):
    return float(torch.cat([each.grad.flatten() for each in module.parameters()]).double().norm())


def record_first_outputs(modules):
    outputs = {}

    def record(name, _module, _inputs, output):
        outputs.setdefault(name, output)

    for name, module in modules.items():
        module.register_forward_hook(partial(record, name))
    return outputs


class Version:
    def __init__(self, name):
        self.name = name
        self.parts = Parts.open(AUDIO_GOLDEN / name / "model")
        self.expected = EXPECTED[name]
        self.flow, self.hift, self.pipeline = (
            golden(AUDIO_GOLDEN / name / f"{part}.safetensors") for part in ("flow", "hift", "pipeline")
        )
        self.tokens = self.flow["tokens"][0].tolist()
        self.prompt = FlowPrompt(
            self.flow["speaker"][0], self.flow["prompt_tokens"][0].tolist(), self.flow["prompt_mel"][0]
        )


@pytest.fixture(scope="module", params=["v2", "v3"])
def version(request):
    return Version(request.param)


@pytest.fixture
def silent_source(monkeypatch):
    monkeypatch.setattr(vocoding, "source_noise", lambda *given, **named: 0 * source_noise(*given, **named))


def test_the_flow_gives_upstreams_mel_and_inner_states(version):
    model = version.parts.load_flow().eval()
    estimator = model.decoder["estimator"]
    if version.name == "v2":
        encoder = model.encoder
        tapped = {
            "embed": encoder.embed,
            "lookahead": encoder.pre_lookahead_layer,
            "block0": encoder.encoders[0],
            "up_layer": encoder.up_layer["conv"],
            "encoder": encoder,
            "time": estimator.time_mlp["linear_2"],
            "down_resnet": estimator.down_blocks[0]["0"],
            "down_block0": estimator.down_blocks[0]["1"][0],
            "mid": estimator.mid_blocks[-1],
        }
    else:
        tapped = {
            "lookahead": model.pre_lookahead_layer,
            "time": estimator.time_embed["time_mlp"],
            "input_embed": estimator.input_embed,
            "block0": estimator.transformer_blocks[0],
        }
    outputs = record_first_outputs({**tapped, "speaker": model.spk_embed_affine_layer})
    (mel,) = make_mels(model, [version.tokens], version.prompt)

    assert_near(mel, version.flow["mel"][0].T, 1e-4)
    assert {f"tap.{name}" for name in outputs} == {name for name in version.flow if name.startswith("tap.")}
    for name, output in outputs.items():
        expected = version.flow[f"tap.{name}"]
        expected = (expected.mT if name in ("up_layer", "down_resnet") else expected).flatten(0, -2)
        assert_near(output[: len(expected)], expected, 1e-4)


def test_utterances_in_one_batch_get_the_mels_that_they_get_alone(version):
    model = version.parts.load_flow().eval()
    no_prompt = FlowPrompt(version.prompt.speaker)
    mels = make_mels(model, [version.tokens, version.tokens[:7], []], no_prompt)
    assert_near(mels[1], version.flow["mel_no_prompt"][0].T, 1e-4)
    assert_near(mels[0], make_mels(model, [version.tokens], no_prompt)[0], 1e-4)
    assert mels[2].shape == (0, 80)


def test_the_stream_gives_upstreams_streaming_mel(version):
    pieces = list(stream_mel(version.parts.load_flow().eval(), version.tokens, version.prompt))
    assert [len(piece) for piece in pieces] == [12, 20, 6]
    assert_near(pieces[0], version.flow["mel_first_chunk"][0].T, 1e-4)
    assert_near(torch.cat(pieces), version.flow["mel_streaming"][0].T, 1e-4)


def test_a_late_piece_of_a_stream_costs_what_an_early_one_does(version, monkeypatch):
    monkeypatch.setattr("inference.cosyvoice.flow_sampling.REMEMBERED_FRAMES", 20)
    model = Flow(replace(version.parts.flow, euler_steps=1)).eval()
    attend = torch.nn.functional.scaled_dot_product_attention
    pairs = []

    def counting(query, key, *others):
        pairs[-1] += query.shape[2] * key.shape[2]
        return attend(query, key, *others)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", counting)
    pairs.append(0)
    for _ in stream_mel(model, range(200), version.prompt):
        pairs.append(0)
    assert len(pairs) > 10 and len(set(pairs[3:-2])) == 1


def flow_batch(version, streaming, rows=(0, 1, 2)):
    given = {name.removeprefix("train."): value for name, value in version.flow.items()}
    lengths = [int(given["token_lengths"][row]) for row in rows]
    frames = [2 * length for length in lengths]
    pairs = list(zip(rows, frames, strict=True))
    return {
        "tokens": torch.cat([given["tokens"][row, : count // 2] for row, count in pairs]).long(),
        "mel": torch.cat([given["mel"][row, :count] for row, count in pairs]),
        "noise": torch.cat([given["noise"][row].T[:count] for row, count in pairs]),
        "is_known": torch.cat([torch.arange(count) < given["prefix_frames"][row] for row, count in pairs]),
        "time": given["t"].flatten()[list(rows)],
        "time_of_frame": given["t"].flatten()[list(rows)].repeat_interleave(torch.tensor(frames)),
        "is_conditioned": given["keep"].flatten()[list(rows)].bool(),
        "speaker": given["speaker"][list(rows)],
        "lengths": lengths,
        "streaming": [streaming] * len(rows),
    }


@pytest.mark.parametrize("recomputes", [False, True])
@pytest.mark.parametrize("mode", ["full", "streaming"])
def test_the_flows_loss_and_gradient_are_upstreams_for_rows_alone(version, mode, recomputes):
    model = version.parts.load_flow()
    set_recomputing(model, recomputes)
    outputs = record_first_outputs({"velocity": model})
    batch = flow_batch(version, mode == "streaming")
    total = train_cosyvoice_flow.compute_loss(model, batch)["flow_loss"]
    loss = total / len(batch["mel"])
    loss.backward()
    expected = version.expected["flow"][mode]
    assert loss.item() == pytest.approx(expected["loss_row_by_row"], rel=1e-5)
    assert gradient_norm(model) == pytest.approx(expected["grad_norm_row_by_row"], rel=1e-4)

    # Upstream's padding leaks into all rows of CosyVoice2 but the longest.
    for row, velocity in enumerate(outputs["velocity"][0].split([2 * length for length in batch["lengths"]])):
        if version.name == "v3" or batch["lengths"][row] == max(batch["lengths"]):
            assert_near(velocity[:, :16], version.flow[f"train.velocity_{mode}"][row].T[: len(velocity)], 1e-4)
    alone = [
        train_cosyvoice_flow.compute_loss(model, flow_batch(version, mode == "streaming", [row])) for row in range(3)
    ]
    assert sum(each["flow_loss"].item() for each in alone) == pytest.approx(total.item(), rel=1e-6)


def test_the_vocoder_gives_upstreams_wave_and_inner_states(version):
    model = version.parts.load_vocoder()
    tapped = {
        "f0": model.f0_predictor,
        "source": model.m_source,
        "tap.conv_pre": model.conv_pre,
        "tap.up0": model.ups[0],
        "tap.source0": model.source_resblocks[0],
        "tap.resblock0": model.resblocks[0],
    }
    outputs = record_first_outputs(tapped)
    model.conv_post.register_forward_pre_hook(lambda _, inputs: outputs.update({"tap.before_post": inputs[0]}))
    outputs["wave"], _ = model(version.hift["mel"].mT, version.hift["noise"])
    for name, output in outputs.items():
        assert_near(output.flatten(), version.hift[name].flatten(), 2e-3)


@pytest.mark.parametrize("piece_frames", [7, 50])
def test_a_streamed_wave_is_the_wave_of_one_pass(version, piece_frames):
    model = files.for_inference(version.parts.load_vocoder())
    mel = version.hift["mel"][0].T.repeat(12, 1) + 0.3 * torch.randn(
        144, 80, generator=torch.Generator().manual_seed(0)
    )
    with torch.no_grad():
        whole, _ = model(mel[None], source_noise(model.config, torch.tensor([0]), len(mel), for_training=False))
    pieces = list(vocoding.stream_audio(model, mel.split(piece_frames)))
    assert sum(len(piece) > 0 for piece in pieces) >= 3
    assert_near(torch.cat(pieces), whole[0], 5e-3)


def test_the_phase_stays_exact_through_a_long_window():
    cycles = frame_cycles(torch.full((1, 1000), 700.25), HiftConfig())
    assert cycles[0, 8, -1].item() == pytest.approx(9 * 700.25 * 20, abs=1e-6)


def test_tokens_become_upstreams_audio(version, silent_source):
    renderer = Renderer.load(version.parts, None, torch.device("cpu"))
    (faster,) = renderer.render([[version.tokens]], version.prompt, speed=1.5)
    assert_near(faster.samples, version.pipeline["wave_speed_1_5"].flatten(), 1e-2)
    if "wave" in version.pipeline:
        (plain,) = renderer.render([[version.tokens]], version.prompt)
        assert_near(plain.samples, version.pipeline["wave"].flatten(), 1e-2)

    # Upstream makes its last piece with full attention. Its CosyVoice2 also vocodes each piece without the next.
    streamed = torch.cat(list(renderer.stream([version.tokens], version.prompt)))
    first, second, _ = lengths = version.expected["streamed_chunk_samples"]
    assert len(streamed) == sum(lengths)
    comparable = first + second
    if version.name == "v2":
        streamed = vocoding.vocode(renderer.vocoder, next(stream_mel(renderer.flow, version.tokens, version.prompt)))
        comparable = first
    assert_near(streamed[:comparable], version.pipeline["wave_streamed"].flatten()[:comparable], 1e-2)


@pytest.fixture(scope="module")
def discriminators():
    """Their weights follow the formula in tests/golden/README.md."""

    def uniform(like, number):
        index = torch.arange(65521)
        period = 2 * ((31 * index * index + 7919 * index + 1009 * number) % 65521).double() / 65521 - 1
        return period.float().repeat(like.numel() // 65521 + 1)[: like.numel()].view_as(like)

    model = Discriminators()
    with torch.no_grad():
        for number, layer in enumerate(each for each in model.modules() if isinstance(each, torch.nn.Conv2d)):
            weight = layer.parametrizations.weight
            weight.original1.copy_(uniform(weight.original1, 3 * number + 1))
            weight.original0.copy_(1.25 + 0.25 * uniform(weight.original0, 3 * number + 2))
            layer.bias.copy_(0.1 * uniform(layer.bias, 3 * number + 3))
    return model


def gan_batch(version, rows=slice(None)):
    mel = version.hift["mel"][0].T
    return {
        "mel": torch.stack([mel[:6], mel[-6:]])[rows],
        "audio": version.hift["gan.real"].reshape(2, -1)[rows],
        "f0": version.hift["gan.f0_target"].reshape(2, -1)[rows],
        "noise_starts": torch.arange(2)[rows, None].expand(-1, 2),
    }


@pytest.fixture
def gan(version, discriminators, monkeypatch):
    noise = version.hift["noise"].reshape(2, -1, 9)
    monkeypatch.setattr(train_vocoder, "source_noise", lambda config, rows, *_, **named: noise[rows])
    model = train_vocoder.Gan(version.parts.load_vocoder(), discriminator_channels=1)
    model.discriminator = discriminators
    return model


@pytest.mark.parametrize("turn", ["discriminator", "generator"])
def test_the_gan_losses_and_gradients_are_upstreams(version, gan, turn, monkeypatch):
    # Upstream takes one median over the whole batch, where we take one for each row.
    by_row = losses.shortfall
    monkeypatch.setattr(losses, "shortfall", lambda lead: by_row(lead.reshape(1, -1)).expand(len(lead)))
    gan.zero_grad()
    loss_of_turn = train_vocoder.discriminator_loss if turn == "discriminator" else train_vocoder.generator_loss
    means = {name: value / 2 for name, value in loss_of_turn(gan, gan_batch(version)).items()}
    total = sum(train_vocoder.LOSS_WEIGHTS.get(name, 0) * value for name, value in means.items())
    total.backward(inputs=list(getattr(gan, turn).parameters()))

    our_names = {
        "loss_disc": "discriminator_loss",
        "loss_gen": "adversarial_loss",
        "loss_fm": "feature_loss",
        "loss_mel": "mel_loss",
        "loss_f0": "f0_loss",
        "loss_tpr": f"{turn}_tpr_loss",
    }
    expected = version.expected["gan"][turn]
    found = {theirs: means[ours].item() for theirs, ours in our_names.items() if theirs in expected}
    found.update(loss=total.item(), grad_norm=gradient_norm(getattr(gan, turn)))
    assert found == pytest.approx(expected, rel=5e-4)


@torch.no_grad()
def test_each_discriminator_scores_as_upstreams_and_rows_do_not_mix(version, gan):
    batch = gan_batch(version)
    fake, _ = gan.generator(batch["mel"], version.hift["noise"].reshape(2, -1, 9))
    judged = zip(gan.discriminator(batch["audio"]), gan.discriminator(fake), strict=True)
    for (real, generated), expected in zip(judged, version.expected["gan"]["scores"], strict=True):
        lead = (real[-1] - generated[-1]).reshape(1, -1)
        found = {
            "count": real[-1].shape[1],
            "mean_real": real[-1].mean().item(),
            "mean_fake": generated[-1].mean().item(),
            "tpr_discriminator": losses.shortfall(lead).item(),
            "tpr_generator": losses.shortfall(-lead).item(),
        }
        assert found == pytest.approx(expected, rel=2e-3, abs=2e-5)

    together = train_vocoder.generator_loss(gan, batch)
    alone = [train_vocoder.generator_loss(gan, gan_batch(version, slice(row, row + 1))) for row in range(2)]
    for name, value in together.items():
        assert (alone[0][name] + alone[1][name]).item() == pytest.approx(value.item(), rel=1e-4)


def full_size_language_model():
    backbone = {
        "vocab_size": 151936, "hidden_size": 896, "intermediate_size": 4864, "num_hidden_layers": 24,
        "num_attention_heads": 14, "num_key_value_heads": 2,
    }  # fmt: skip
    weights = CosyVoiceLM(CosyVoiceConfig(backbone, speech_tokenizer=COSYVOICE3_TOKENIZER)).state_dict()
    return {**official.to_their_names(weights), "llm.model.lm_head.weight": weights["backbone.embed_tokens.weight"]}


FULL_SIZE = {
    "v2_flow": lambda: Flow(FlowConfig()).state_dict(),
    "v3_flow": lambda: Flow(COSYVOICE3).state_dict(),
    "v2_hift": lambda: Hift(HiftConfig()).state_dict(),
    "v3_hift": lambda: Hift(HiftConfig(causal=True)).state_dict(),
    "v3_llm": full_size_language_model,
    "discriminator": lambda: Discriminators().state_dict(),
}


@pytest.mark.parametrize("name", FULL_SIZE)
def test_at_full_size_the_keys_and_shapes_are_the_official_ones(name):
    with torch.device("meta"):
        shapes = {key: list(tensor.shape) for key, tensor in FULL_SIZE[name]().items()}
    expected = json.loads((AUDIO_GOLDEN / "official_keys" / f"{name}.json").read_text())
    if name == "discriminator":  # They are never stored under these names, so ours have one level less.
        expected = {key.replace(".discriminators", "", 1): shape for key, shape in expected.items()}
        expected = files.generator_weights(expected)
    assert shapes == expected


def test_a_vocoder_loads_under_the_older_names_and_from_a_gans_checkpoint(version, tmp_path):
    weights = version.parts.load_vocoder().state_dict()
    older = {
        "generator."
        + name.replace("parametrizations.weight.original0", "weight_g").replace(
            "parametrizations.weight.original1", "weight_v"
        ): tensor
        for name, tensor in weights.items()
    }
    torch.save({**older, "discriminator.mpd.bias": torch.zeros(1), "epoch": 3, "step": 9}, tmp_path / "hift.pt")
    torch.testing.assert_close(files.load_vocoder(version.parts.vocoder, tmp_path).state_dict(), weights)


def test_the_features_of_a_tone_are_upstreams():
    expected = golden(AUDIO_GOLDEN / "features/tone.safetensors")
    samples = torch.from_numpy(soundfile.read(AUDIO_GOLDEN / "features/tone.wav", dtype="float32")[0])
    assert_near(mel_scale(8000).log_mel(samples), expected["mel_8000"], 1e-4)
    assert_near(mel_scale(None).log_mel(samples), expected["mel_12000"], 1e-4)
    assert_near(sinc_resample(samples, 24000, 16000), expected["wave_16k"].flatten(), 1e-5)
    assert_near(filter_bank(expected["wave_16k"].flatten()), expected["fbank"], 1e-3)


def test_building_and_sampling_leave_the_global_generator_alone(version):
    noise_table.cache_clear()
    before = torch.get_rng_state()
    Renderer.load(version.parts, None, torch.device("cpu")).render([[version.tokens[:3]]], version.prompt)
    assert torch.equal(torch.get_rng_state(), before)
    assert_near(noise_table(torch.device("cpu"))[:46].T, version.flow["noise"][0, :, :46], 0)


@pytest.fixture(scope="module")
def cosyvoice3():
    return CosyVoiceFolder.open(AUDIO_GOLDEN / "v3/model")


def test_cosyvoice3_has_upstreams_special_tokens(cosyvoice3):
    assert json.loads((AUDIO_GOLDEN / "v3/special_tokens.json").read_text("utf-8")) == COSYVOICE3_SPECIAL_TOKENS
    expected = EXPECTED["v3"]["llm"]
    assert encode_text(cosyvoice3.text_tokenizer, expected["instruction"]) == expected["instruction_ids"]
    assert encode_text(cosyvoice3.text_tokenizer, expected["greedy"]["text"]) == expected["greedy"]["text_ids"]


@pytest.mark.parametrize("layout", ["unistream", "bistream"])
def test_cosyvoice3_has_upstreams_loss_for_each_row(cosyvoice3, layout):
    expected = EXPECTED["v3"]["llm"]
    model = cosyvoice3.build_model()
    positions = expected["corpus"][layout]["positions"]
    for line, wanted in zip(ROWS.read_text("utf-8").splitlines(), expected["utterances"], strict=True):
        row = json.loads(line)
        text = encode_text(cosyvoice3.text_tokenizer, row["text"])
        speech = row["speech_tokens"]
        bistream = layout == "bistream" and allows_bistream(len(text), len(speech), model.config)
        batch = pack([lay_out(text, speech, bistream, model.config, expected["instruction_ids"])])
        assert len(batch["targets"]) == wanted[layout]["positions"]
        loss = train_cosyvoice.compute_loss(model, batch, smoothing=0)["loss"]
        assert loss.item() == pytest.approx(wanted[layout]["loss_sum"], rel=1e-5)
        (loss / positions).backward()
    assert gradient_norm(model) == pytest.approx(expected["corpus"][layout]["grad_norm"], rel=1e-4)


def test_cosyvoice3_decodes_as_upstream_alone_and_in_a_batch(cosyvoice3):
    expected = EXPECTED["v3"]["llm"]["greedy"]
    model = cosyvoice3.build_model().eval()
    model.config = replace(model.config, sampling=Sampling(top_k=1, win_size=0))
    prompt = encode_text(cosyvoice3.text_tokenizer, expected["prompt_text"])
    given = (expected["text_ids"], torch.Generator(), prompt, expected["prompt_speech_tokens"], 12)
    assert generate(model, *given) == expected["first_tokens"]
    others = [
        Request([5, 6], torch.Generator(), max_tokens=3),
        Request(list(range(60)), torch.Generator(), max_tokens=15),
    ]
    made = generate_many(model, [others[0], Request(*given), others[1]])
    assert made == [generate_many(model, others[:1])[0], expected["first_tokens"], generate_many(model, others[1:])[0]]


def test_a_run_of_silences_is_cut_to_five():
    assert list(without_long_silences([7, 1, 2, 28, 1, 1, 55, 2, 9, 1])) == [7, 1, 2, 28, 1, 1, 9, 1]
