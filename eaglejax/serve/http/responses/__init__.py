"""OpenAI's Responses API, served as a chat."""
