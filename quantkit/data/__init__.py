"""Images, arrays, text, readers and random inputs, turned into feeds."""
