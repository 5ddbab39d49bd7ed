import pytest
from tiny import BOS, END_OF_TURN, EOS, make_tokenizer

from skerry.config.schema import RendererConfig
from skerry.episodes import Completion
from skerry.model.renderer import Renderer
from skerry.model.source import ModelSource


def renderer(system_prompt=None, tokenizer=None, **config):
    return Renderer(
        ModelSource("tiny", None, None, tokenizer or make_tokenizer(), frozenset([EOS, END_OF_TURN])),
        RendererConfig(**config),
        system_prompt,
    )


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
    assert text in renderer().decode(Completion(list(ids), [], truncated=True))


def test_a_model_without_a_template_gets_plain_text():
    plain = renderer("Be brief", make_tokenizer(template=None))
    assert plain.render("hi") == "Be brief\n\nhi"
    with pytest.raises(ValueError, match="no chat template"):
        plain.encode([{"role": "user", "content": "hi"}])


@pytest.mark.parametrize(("chat", "end"), [(True, END_OF_TURN), (False, EOS)])
def test_a_written_reply_ends_as_the_template_ends_one(chat, end):
    ids = renderer(chat_template=chat).encode_reply("a<|end|>", closed=True)
    assert [token for token in ids if token <= END_OF_TURN] == [end] == ids[-1:]
