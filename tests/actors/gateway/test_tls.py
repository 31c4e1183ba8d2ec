"""A server that is started as one of vLLM's would be: with TLS, a prefix, and vLLM's own keywords."""

import ssl
import subprocess

import openai
import pytest

from chairlift import StartError, launch


@pytest.fixture
def certificate(tmp_path):
    files = {"ssl_certfile": tmp_path / "cert.pem", "ssl_keyfile": tmp_path / "key.pem"}
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-out", files["ssl_certfile"], "-keyout", files["ssl_keyfile"]], check=True)
    return files


def test_the_openai_client_streams_over_https_with_and_without_the_prefix(tiny, certificate):
    with pytest.warns(UserWarning, match="--trust-remote-code is ignored"):
        engine = launch(tiny, device="cpu", port=0, root_path="/llm/", trust_remote_code=True, **certificate)
    with engine:
        assert engine.url.startswith("https://")
        expected = engine.generate("Hi", seed=1, max_tokens=8).text
        trust = ssl.create_default_context(cafile=certificate["ssl_certfile"])
        for prefix in ("", "/llm"):
            http = openai.DefaultHttpxClient(verify=trust)
            with openai.OpenAI(base_url=f"{engine.url}{prefix}/v1", api_key="none", http_client=http) as client:
                chunks = client.completions.create(model=str(tiny), prompt="Hi", seed=1, max_tokens=8, stream=True)
                assert "".join(chunk.choices[0].text for chunk in chunks) == expected


def test_a_certificate_without_its_key_stops_the_start(tiny, certificate):
    with pytest.raises(StartError, match="its own private key"):
        launch(tiny, port=0, ssl_certfile=certificate["ssl_certfile"])


def test_vllms_quantization_is_refused_on_weights_that_are_not_quantized(tiny):
    with pytest.raises(StartError, match="Use --quantize int8"):
        launch(tiny, quantization="fp8")
