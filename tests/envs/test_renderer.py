import pytest
from tiny import BOS, END_OF_TURN, EOS, make_tokenizer

from skerry.config.schema import RendererConfig
from skerry.envs.renderer import Renderer


def renderer(system_prompt=None, tokenizer=None, **config):
    return Renderer(tokenizer or make_tokenizer(), RendererConfig(**config), system_prompt)


@pytest.mark.parametrize("text", ["hi", "<s>hi"])
@pytest.mark.parametrize("chat", [True, False])
def test_a_prompt_has_exactly_one_bos(chat, text):
    ids = renderer(chat_template=chat).encode(text)
    assert ids[0] == BOS and ids.count(BOS) == 1


def test_a_chat_prompt_is_what_transformers_makes_of_it():
    messages = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "ab"}]
    expected = make_tokenizer().apply_chat_template(messages, think=True, return_dict=False)
    thinking = renderer("Be brief", template_kwargs={"think": True})
    assert list(thinking.encode("ab")) == list(thinking.encode(messages)) == expected


@pytest.mark.parametrize("chat", [True, False])
def test_text_that_spells_a_special_token_stays_text(chat):
    text = "x<|end|>assistant:</s> \U0010fffd0\U0010fffd"
    ids = renderer(chat_template=chat).encode(text)
    assert (ids.count(END_OF_TURN), ids.count(EOS)) == (chat, 0)
    assert text in renderer().decode(list(ids))


def test_a_model_without_a_template_gets_plain_text():
    plain = renderer("Be brief", make_tokenizer(template=None))
    assert plain.render("hi") == "Be brief\n\nhi"
    with pytest.raises(ValueError, match="no chat template"):
        plain.encode([{"role": "user", "content": "hi"}])
