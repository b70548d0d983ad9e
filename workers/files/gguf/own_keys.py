"""Treadle's own GGUF keys, for what a checkpoint says and the standard keys cannot. Other programs ignore them."""

HAS_OUTPUT_HEAD = "treadle.has_output_head"  # false for an embedding model that was saved without its head
MAX_INPUT_TOKENS = "treadle.max_input_tokens"  # sentence-transformers' max_seq_length, for an encoder

ROUNDS_YARN_RAMP = "treadle.rope.rounds_yarn_ramp"  # false for YaRN with `truncate` off

# In a projector file: whether the language model lets an image's tokens see each other.
HAS_BIDIRECTIONAL_IMAGES = "treadle.vision.is_bidirectional"

MAX_TOKENS = "treadle.sampling.max_tokens"
TYPICAL_P = "treadle.sampling.typical_p"

END_TOKEN_IDS = "treadle.tokenizer.end_token_ids"  # beyond the three that GGUF has keys for
ADDED_BOS_ID = "treadle.tokenizer.added_bos_id"  # what add_bos_token adds, if that is not the BOS token
ADDED_EOS_ID = "treadle.tokenizer.added_eos_id"  # what add_eos_token adds, if that is not the EOS token
NFC = "treadle.tokenizer.nfc"  # text is Unicode-normalised first
IGNORE_MERGES = "treadle.tokenizer.ignore_merges"  # in place of what tokenizer.ggml.pre implies
MERGES = "treadle.tokenizer.merges"  # of a SentencePiece vocabulary, in place of the merges that its scores imply
METASPACE_SCHEME = "treadle.tokenizer.metaspace.prepend_scheme"  # first, always or never, as in tokenizers' Metaspace
METASPACE_SPLIT = "treadle.tokenizer.metaspace.split"  # text is cut at spaces before merging
ISOLATES_HAN = "treadle.tokenizer.isolates_han"  # false if WordPiece leaves Chinese characters within their words
TOKEN_STRIPS = "treadle.tokenizer.token_strips"  # for each token, the sides on which it absorbs white space

# The bits of TOKEN_STRIPS, which are tokenizers' `lstrip` and `rstrip`.
STRIPS_LEFT = 1
STRIPS_RIGHT = 2
