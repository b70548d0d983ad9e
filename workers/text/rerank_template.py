"""The prompt of a decoder that reranks. It has the literal words `{query}` and `{document}`, and is not Jinja."""

TEMPLATE_KEY = "tokenizer.chat_template.rerank"
QWEN3_TASK = "Judge whether the Document meets the requirements based on the Query and the Instruct provided."
# The prompt that Qwen3-Reranker was trained with, for a file that has none.
QWEN3_TEMPLATE = (
    f'<|im_start|>system\n{QWEN3_TASK} Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
    "<Instruct>: Given a web search query, retrieve relevant passages that answer the query\n"
    "<Query>: {query}\n<Document>: {document}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
)
