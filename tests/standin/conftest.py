import pytest
from twins import language_model


@pytest.fixture
def base(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 3}
    language_model(vocab_size=384, tie_word_embeddings=True, **sizes).save_pretrained(
        tmp_path / "base"
    )
    return tmp_path / "base"
