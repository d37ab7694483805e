"""The names that transformers and sentence-transformers give to outputs and weights."""

PROJECTION_NAMES = ("text_embeds", "image_embeds")
EMBEDDING_NAMES = ("embedding", "sentence_embedding", *PROJECTION_NAMES)  # a vector for each row
STATE_NAMES = ("last_hidden_state", "token_embeddings")  # a vector for each token
CLASS_TOKEN = "cls_token"
