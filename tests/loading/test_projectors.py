import json
import shutil

import pytest
from generated import drawings, tiny_projectors
from helpers import ROOT, VISION_MODEL, assert_close, cli, fresh_logits, gpus, noise, shown, user

import llamapy
from llamapy._loading import hub_names

pytestmark = pytest.mark.on_gpus


def test_a_projector_shows_in_placement_and_estimates(seeing_files):
    path, projector = seeing_files("idefics3")
    model, plain = llamapy.Model(path, mmproj=projector), llamapy.Model(path)
    device = gpus()[0].name if gpus() else "CPU"
    assert (model.modalities, model.placement.projector) == (("text", "image"), device)
    assert "and projector" in str(model.placement)
    more = sum(model.placement.bytes.values()) - sum(plain.placement.bytes.values())
    assert more == pytest.approx(projector.stat().st_size, rel=0.05)
    estimated = llamapy.estimate(path, mmproj=projector)
    weights = [sum(each.weights for each in found.values()) for found in (estimated, llamapy.estimate(path))]
    assert weights[0] == weights[1] + more
    assert estimated[device].total == pytest.approx(model.context().memory[device].total, rel=0.05)


def test_a_projector_follows_the_devices(seeing, start_worker):
    first, second = (llamapy.connect(start_worker().address)[0] for _ in range(2))
    expected = fresh_logits(seeing(), shown(noise()))
    split = {"devices": [first, second], "tensor_split": [0, 1]}
    for options, device in ((split, second.name), (split | {"mmproj_offload": False}, "CPU")):
        with seeing(load=options) as model:
            assert model.placement.projector == device
            fresh_logits(model, shown(noise(1)))  # and that context's buffers are freed
            assert_close(fresh_logits(model, shown(noise())), expected)


def test_a_projector_of_another_model_is_refused(seeing_files, tiny_file, path):
    projector = seeing_files("idefics3")[1]
    with pytest.raises(llamapy.LoadError, match="mismatch between text model"):
        llamapy.Model(tiny_file(width=128), mmproj=projector)
    for kind in tiny_projectors.KINDS:
        with pytest.raises(llamapy.LoadError, match="the projector is another model's"):
            llamapy.Model(path, mmproj=seeing_files(kind)[1])
    with pytest.raises(llamapy.LoadError, match="cannot load the projector"):
        llamapy.Model(path, mmproj=path)
    with pytest.raises(FileNotFoundError):
        llamapy.Model(path, mmproj="absent.gguf")


def test_image_max_tokens_is_honoured_or_refused(seeing, path):
    large = shown(noise(0, 500, 500))
    assert seeing("qwen2vl_merger").chat_tokens(large).count(-1) > 300
    assert 8 < seeing("qwen2vl_merger", load={"image_max_tokens": 30}).chat_tokens(large).count(-1) <= 30
    with pytest.raises(ValueError, match="image_max_tokens=8 cannot be honoured"):
        seeing("gemma3", load={"image_max_tokens": 8})
    with pytest.raises(ValueError, match="without a projector"):
        llamapy.Model(path, image_max_tokens=8)


def test_from_pretrained_finds_the_projector(seeing_files, path, tmp_path):
    folder = seeing_files("gemma3")[0].parent
    assert llamapy.Model.from_pretrained(folder).modalities == ("text", "image")
    for options in ({"mmproj": False}, {"vocab_only": True}):
        assert llamapy.Model.from_pretrained(folder, **options).modalities == ("text",)
    for file in (path, folder / "mmproj.gguf"):
        shutil.copy(file, tmp_path)
    with pytest.warns(UserWarning, match="will take only text: the projector is another model's"):
        assert llamapy.Model.from_pretrained(tmp_path).context().generate(user("a"), max_tokens=1)


@pytest.mark.parametrize(
    ("files", "chosen"),
    [
        (["mmproj-BF16.gguf", "mmproj-F16.gguf", "mmproj-F32.gguf"], 1),
        (["mmproj-m-3B-f16.gguf", "mmproj-m-7B-f32.gguf", "mmproj-m-7B-Q8_0.gguf"], 2),
        (["m-7B.mmproj-fp16.gguf", "mmproj.txt"], 0),
    ],
)
def test_which_projector(files, chosen):
    assert hub_names.projector_for("m-7B-Q4_K_M.gguf", ["m-7B-Q4_K_M.gguf", *files]) == files[chosen]


@pytest.fixture(scope="module")
def smolvlm():
    if llamapy.engine().route == "conda-forge":
        pytest.skip("this engine takes minutes over an image")
    with llamapy.Model.from_pretrained(VISION_MODEL, progress=False) as model:
        yield model


@pytest.mark.one_engine
@pytest.mark.parametrize("name", drawings.QUESTIONS)
def test_smolvlm_answers_as_under_transformers(smolvlm, name):
    draw, question, word = drawings.QUESTIONS[name]
    expected = json.loads((ROOT / "tests/data/reference.json").read_text("utf-8"))["images"][name]
    reply = smolvlm.context().generate(shown(draw(), question), temperature=0, max_tokens=16, stop=".")
    assert word in reply.text.lower()
    first_sentence = expected["text"].partition(".")[0]  # there is a near tie further on
    assert (reply.text, reply.usage.prompt_tokens) == (first_sentence, expected["prompt_tokens"])


@pytest.mark.one_engine
@pytest.mark.before_release  # the manual's sample of it always runs
@pytest.mark.usefixtures("smolvlm")
def test_the_command_answers_about_a_photo(tmp_path):
    drawings.colour("green").save(tmp_path / "photo.jpg")
    words = ["--image", tmp_path / "photo.jpg", "What color is this image?", "--temp", "0", "-n", "16"]
    assert "green" in cli("run", VISION_MODEL, *words).stdout.lower()
