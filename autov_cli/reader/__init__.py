"""The print of a page: finding its lines, spelling them, and matching a question to them."""
