"""Between text and tokens: prompts, chats, and where an answer ends."""
