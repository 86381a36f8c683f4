//! Text in and out: tokenizer, chat template, streaming detokenizer and stop strings.
