"""The published SmolVLM on real photographs, through the whole engine, against transformers' processor and model."""

import pytest
import transformers
from PIL import Image
from sklearn.datasets import load_sample_images

from chairlift import launch
from chairlift.actors.runtime.downloads import find_model
from tests.support.vision import image_error, load_image_reference

pytestmark = pytest.mark.slow

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
FEWER_TILES = {"size": {"longest_edge": 1024}}  # A photograph then has 5 tiles, not 13.
TOLERANCE = 0.02


def test_a_conversation_with_two_photographs_matches_transformers():
    pagoda, flower = map(Image.fromarray, load_sample_images().images)
    pictures = [pagoda.crop((0, 60, 640, 330)), flower]  # They have one row of tiles, and two.
    parts = [[{"type": "image", "image": each}, {"type": "text", "text": "What is this?"}] for each in pictures]
    messages = [
        {"role": "user", "content": parts[0]},
        {"role": "assistant", "content": [{"type": "text", "text": "A pagoda by a lake."}]},
        {"role": "user", "content": parts[1]},
    ]
    with launch(MODEL, device="cpu", dtype="float32", mm_processor_kwargs=FEWER_TILES) as client:
        answer = client.generate(messages, max_tokens=16, temperature=0, logprobs=True)
    assert "flower" in answer.text.lower()

    folder = find_model(MODEL, None)
    processor = transformers.AutoProcessor.from_pretrained(folder)
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = processor(text=text, images=[pictures], return_tensors="pt", **FEWER_TILES)
    prompt = inputs.input_ids[0].tolist()
    assert answer.prompt_token_ids == prompt
    error = image_error(load_image_reference(folder), prompt, inputs.pixel_values, answer.token_ids, answer.logprobs)
    assert error < TOLERANCE
