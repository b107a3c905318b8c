"""Floor 4: results go in, and typed facts come out. Nothing here touches a card or words an answer."""
