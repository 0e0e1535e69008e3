"""A model's tokens, as llguidance needs them. Only a grammar's process imports this."""

from llguidance import LLTokenizer, TokenizerWrapper

from eaglejax.grammar.messages import Mask, Vocabulary, mask_words


class Alphabet:
    """A vocabulary, indexed for masking. That takes a second or so."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        read = LLTokenizer(vocabulary.tokenizer_json, eos_token=0, slices=[])
        # llguidance takes any added token like `<table>` for a special one, whatever its flag says.
        tags = {
            token: text
            for token, text in vocabulary.added_text.items()
            if read.is_special_token(token) and "\ufffd" not in text  # not a piece of a character
        }
        self.tokenizer = LLTokenizer(TokenizerWrapper(_Speller(read, tags)))
        self.tag_ids = {read.decode_str([token]): token for token in tags}
        self.eos_ids = frozenset(vocabulary.eos_ids)
        self._eos_bits = sum(1 << token for token in self.eos_ids)
        shared = min(vocabulary.size, read.vocab_size)  # either may have more
        self._text_bits = (1 << shared) - 1 & ~self._eos_bits
        self._bytes = 4 * mask_words(vocabulary.size)

    def mask(self, found: bytes, may_end: bool) -> tuple[Mask, int]:
        """An EOS ends the answer, even one that the grammar could take as text."""
        bits = int.from_bytes(found, "little") & self._text_bits | self._eos_bits * may_end
        return bits.to_bytes(self._bytes, "little"), bits.bit_count()


class _Speller:
    """llguidance forces the tokens that this gives for a fixed text, so they must spell it exactly.

    A tokenizer's own may not: it normalises Unicode, and takes `<eos>` for a special token.
    """

    bos_token_id = None

    def __init__(self, tokenizer: LLTokenizer, tags: dict[int, str]) -> None:
        ids = range(tokenizer.vocab_size)
        self._tokenizer = tokenizer
        self.tokens = [tokenizer.decode_bytes([token]) for token in ids]
        for token, text in tags.items():
            self.tokens[token] = text.encode()
        self._special = set(filter(tokenizer.is_special_token, ids)) - tags.keys()
        self.special_token_ids = sorted(self._special)
        # One that no text can be, since `Alphabet.mask` sees to the real ones.
        self.eos_token_id = len(self.tokens)
        self.tokens.append(b"<end>")
        self.special_token_ids.append(self.eos_token_id)

    def __call__(self, text: bytes) -> list[int]:
        usual = self._tokenizer.tokenize_bytes(text)
        if self._special.isdisjoint(usual) and b"".join(self.tokens[t] for t in usual) == text:
            return usual
        return self._tokenizer.greedy_tokenize(text.decode())
