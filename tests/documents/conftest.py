import pytest
from tiny_models import tiny_model, word_tokenizer


@pytest.fixture(scope="session")
def saved_llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    model = tiny_model("llama")
    model.generation_config.eos_token_id = list(range(2, 30))  # so that random answers end
    model.save_pretrained(folder)
    word_tokenizer().save_pretrained(folder)
    return folder
