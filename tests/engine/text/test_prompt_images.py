"""Chats with images become the right tokens and tiles, and bad or excessive images are refused."""

import msgspec
import pytest
from msgspec import Raw, structs

from chairlift import RequestError
from chairlift.engine.images.preprocessing import Idefics3Preprocessing, PixtralPreprocessing, QwenPreprocessing
from chairlift.engine.messages import GenerateTask, TokenizeTask
from chairlift.engine.protocol import has_images
from chairlift.engine.settings import Settings
from chairlift.engine.text import prompt_images
from chairlift.engine.text.prompts import PromptEncoder
from chairlift.engine.text.vocabulary import load_tokenizer
from chairlift.engine.weights.checkpoint import read_checkpoint
from tests.support.pictures import data_url, image_part, noise, png_of_rows, saved

SIZES = {"patch_size": 4, "merge_size": 2}
QWEN = QwenPreprocessing(**SIZES, min_pixels=64, max_pixels=4096)
START, PAD, END = "<|vision_start|>", "<|image_pad|>", "<|vision_end|>"
TOKENS = [START, PAD, END, "[IMG]", "[IMG_BREAK]", "[IMG_END]", "<image>", "<fake_token_around_image>"]
# Like Mistral's, this template takes image parts only from a user. It writes a colon only before an image part.
TEMPLATE = (
    "{% for m in messages %}({{ m.role }} {% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{% if part.type == 'text' %}{{ part.text }}{% elif m.role == 'user' %}:PLACEHOLDER"
    "{% else %}{{ raise_exception('only text') }}{% endif %}{% endfor %}{% endif %}{% for c in m.tool_calls %}"
    "<function={{ c.function.name }}>{{ c.function.arguments | tojson }}</function>{% endfor %}){% endfor %}"
)
ONE_TOKEN, TWO_TOKENS, SIX_TOKENS = saved(noise(8, 8)), saved(noise(16, 8), "JPEG"), saved(noise(24, 16), "WEBP")


class Model:
    def __init__(self, folder, preprocessing=QWEN, template=TEMPLATE, **settings):
        self.tokenizer = load_tokenizer(folder)
        self.tokenizer.add_special_tokens(TOKENS)
        placeholder = preprocessing.template_form.format(preprocessing.image_token) if preprocessing else ""
        checkpoint = read_checkpoint(folder, max_model_len=2000)
        checkpoint = structs.replace(
            checkpoint,
            config=structs.replace(checkpoint.config, vocab_size=300),
            preprocessing=preprocessing,
            chat_template=template.replace("PLACEHOLDER", placeholder),
        )
        self._encoder = PromptEncoder(checkpoint, self.tokenizer, Settings.checked(model=folder, **settings))

    def encode(self, messages, key="", **options):
        return self._encoder.encode(GenerateTask(1, as_raw(messages), as_raw(options), seed=0, key=key))

    def tokenize(self, messages):
        return self._encoder.tokenize(TokenizeTask(1, as_raw(messages), as_raw({}))).tokens.token_ids

    def text_of(self, encoded):
        """The prompt's text, with each token that a tile covers shown as the number of its image."""
        texts = [self.tokenizer.decode([token], skip_special_tokens=False) for token in encoded.prompt]
        for number, image in enumerate(encoded.images, 1):
            for tile in image.tiles:
                for row in range(tile.rows):
                    start = tile.start + row * tile.row_stride
                    assert set(texts[start : start + tile.columns]) <= {PAD, "[IMG]", "<image>"}
                    texts[start : start + tile.columns] = str(number) * tile.columns
        return "".join(texts).replace(START, "<").replace(END, ">")


def as_raw(value):
    return Raw(msgspec.msgpack.encode(value))


def said(role, *parts, **fields):
    return {"role": role, "content": [image_part(part) if isinstance(part, bytes) else part for part in parts]} | fields


def calling(*ids):
    return {"role": "assistant", "tool_calls": [{"id": id, "function": {"name": "f", "arguments": "{}"}} for id in ids]}


@pytest.fixture(scope="module")
def model(tiny):
    return Model(tiny)


def test_images_take_their_places_in_messages_of_every_role(model):
    messages = [said("system", "a", ONE_TOKEN), said("user", TWO_TOKENS, "b", SIX_TOKENS), said("assistant", ONE_TOKEN)]
    encoded = model.encode(messages)
    assert model.text_of(encoded) == "(system a<1>)(user :<22>b:<333333>)(assistant <4>)"
    assert [image.file for image in encoded.images] == [ONE_TOKEN, TWO_TOKENS, SIX_TOKENS, ONE_TOKEN]
    assert len({image.digest for image in encoded.images}) == 3
    assert model.tokenize(messages) == encoded.prompt


def test_results_that_come_out_of_order_keep_their_own_images(model):
    results = [said("tool", SIX_TOKENS, tool_call_id="b"), said("tool", "x", ONE_TOKEN, tool_call_id="a")]
    encoded = model.encode([said("user", "Go"), calling("a", "b"), *results, said("user", TWO_TOKENS)])
    assert model.text_of(encoded).endswith("(tool x<1>)(tool <222222>)(user :<33>)")
    assert [image.file for image in encoded.images] == [ONE_TOKEN, SIX_TOKENS, TWO_TOKENS]


@pytest.mark.parametrize(("template", "ending"), [
    (TEMPLATE.replace("m.tool_calls", "[]"), "(user Result of f: :<11>)"),
    ("{% for m in messages %}({{ m.role + ' ' + m.content }}){% endfor %}", "(user Result of f: <11>)"),
], ids=["no tools", "no parts"])  # fmt: skip
def test_a_template_that_cannot_render_a_result_or_a_part_still_shows_the_image(tiny, template, ending):
    model = Model(tiny, template=template)
    encoded = model.encode([said("user", "Go"), calling("a"), said("tool", TWO_TOKENS, tool_call_id="a")])
    assert model.text_of(encoded).endswith(ending)


@pytest.mark.parametrize("messages", ["messages[1:]", "messages + messages"])
@pytest.mark.parametrize("role", ["user", "assistant"])
def test_a_template_that_drops_or_repeats_an_image_is_an_error(tiny, messages, role):
    model = Model(tiny, template=TEMPLATE.replace("in messages", f"in ({messages} if messages[3] else messages)"))
    with pytest.raises(RequestError, match="chat template"):
        model.encode([said(role, ONE_TOKEN), *[said("user", "a")] * 3])


def test_text_that_spells_the_placeholder_is_no_image(model):
    spelled = f"{START}{PAD}{END}"
    encoded = model.encode([said("user", spelled, TWO_TOKENS, PAD), said("assistant", spelled)])
    assert model.text_of(encoded) == f"(user <{PAD}>:<11>{PAD})(assistant <{PAD}>)"
    assert model.encode([said("user", spelled)]).images == []


def test_tiles_skip_the_text_tokens_between_rows_and_between_tiles(tiny):
    pixtral = Model(tiny, PixtralPreprocessing(**SIZES, longest_edge=64))
    assert pixtral.text_of(pixtral.encode([said("user", SIX_TOKENS)])) == "(user :111[IMG_BREAK]111[IMG_END])"
    smolvlm = Model(tiny, Idefics3Preprocessing(**SIZES, tile_side=16, longest_edge=32))
    text = smolvlm.text_of(smolvlm.encode([said("user", TWO_TOKENS)])).replace("<fake_token_around_image>", "|")
    assert text == "(user :|<row_1_col_1>1111|<row_1_col_2>1111\n\n|<global-img>1111|)"


@pytest.mark.parametrize("part", [
    {"type": "image_url", "image_url": data_url(SIX_TOKENS, "application/octet-stream")},
    {"type": "image_url", "image_url": {"url": data_url(SIX_TOKENS), "detail": "low"}, "uuid": "a"},
    {"type": "input_image", "image_url": data_url(SIX_TOKENS)},
    {"image": SIX_TOKENS, "type": "image"},
], ids=["string", "object", "responses", "bytes"])  # fmt: skip
def test_each_form_of_a_part_gives_the_same_image_and_is_noticed_without_decoding(model, part):
    assert model.encode([said("user", part)]).images == model.encode([said("user", SIX_TOKENS)]).images
    assert has_images(as_raw([said("user", part)]))
    assert not has_images(as_raw([said("user", '{"type": "image"} typeimage')]))


def test_an_image_is_decoded_once_for_each_key_and_its_digest_follows_the_settings(tiny, monkeypatch):
    decoded = []
    measure = prompt_images.check_and_measure
    monkeypatch.setattr(prompt_images, "check_and_measure", lambda file: decoded.append(file) or measure(file))
    model = Model(tiny)
    first = [said("user", ONE_TOKEN)]
    (image,) = model.encode(first).images
    model.encode([*first, said("assistant", "a"), said("user", TWO_TOKENS)])
    assert decoded == [ONE_TOKEN, TWO_TOKENS]
    model.encode(first, key="another")
    assert decoded == [ONE_TOKEN, TWO_TOKENS, ONE_TOKEN]
    assert Model(tiny, structs.replace(QWEN, resample=0)).encode(first).images[0].digest != image.digest


@pytest.mark.parametrize(("part", "words"), [
    (image_part(SIX_TOKENS[:-99]), r"image 2 \(messages\[1\].content\[1\]\) is damaged"),
    (image_part(b"%PDF-1.7"), "image 2 .* is a PDF"),
    ({"type": "image_url", "image_url": "file:///picture.png"}, "image 2 .* reads no files"),
    ({"type": "image_url", "image_url": "http://127.0.0.1/picture.png"}, "image 2 .* --allowed-media-domains"),
    ({"type": "image_url", "image_url": {"url": 1}}, "image 2 .* has no data"),
    *[({"type": kind}, f"a part of type {kind}") for kind in ("video_url", "input_audio", "file")],
], ids=lambda value: value if isinstance(value, str) else "")  # fmt: skip
def test_a_bad_part_is_refused_by_name(model, part, words):
    with pytest.raises(RequestError, match=words) as refusal:
        model.encode([said("user", ONE_TOKEN), said("user", "a", part)])
    assert (refusal.value.code, refusal.value.field) == ("invalid_request", "prompt")


@pytest.mark.parametrize(("files", "words"), [
    ([ONE_TOKEN] * 21, "21 images, and the limit is 20"),
    ([ONE_TOKEN, png_of_rows(9000, 9000, rows=[])], "image 2 .* 9,000 x 9,000"),
    ([png_of_rows(8192, 8192, rows=[])] * 17, "limit is 1,073,741,824"),
], ids=["count", "pixels", "pixels together"])  # fmt: skip
def test_a_request_over_a_limit_is_refused_before_any_image_is_decoded(tiny, monkeypatch, files, words):
    monkeypatch.delattr(prompt_images, "check_and_measure")
    with pytest.raises(RequestError, match=words) as refusal:
        Model(tiny, limit_mm_per_prompt={"image": 20}).encode([said("user", *files)])
    assert refusal.value.code == "too_large"


def test_images_count_towards_the_context_and_are_never_truncated(model):
    with pytest.raises(RequestError) as refusal:
        model.encode([said("user", *[saved(noise(64, 64))] * 32)])
    assert refusal.value.reason == "context_length_exceeded"
    messages = [said("user", SIX_TOKENS)]
    whole = model.encode(messages)
    assert model.encode(messages, truncate_prompt_tokens=len(whole.prompt)).images == whole.images
    with pytest.raises(RequestError, match="cannot be truncated"):
        model.encode(messages, truncate_prompt_tokens=len(whole.prompt) - 1)


def test_a_model_without_a_tower_refuses_an_image_in_a_message_and_replaces_one_in_a_result(tiny):
    model = Model(tiny, preprocessing=None)
    with pytest.raises(RequestError, match="only text is supported by this model"):
        model.encode([said("user", ONE_TOKEN)])
    encoded = model.encode([said("user", "Go"), calling("a"), said("tool", b"damaged", tool_call_id="a")])
    assert model.text_of(encoded).endswith(
        "(tool [The result has a part of type image_url, which this model cannot read.])"
    )
    assert (encoded.images, encoded.replaced_images) == ([], 1)
