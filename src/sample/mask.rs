//! Narrows the tokens that a row may pick.

/// One row's mask, laid out as [`super::mask_words`] says. It always allows some token.
pub struct Mask<'a> {
    words: &'a mut [u32],
    vocabulary: usize,
}

impl<'a> Mask<'a> {
    pub fn new(words: &'a mut [u32], vocabulary: usize) -> Self {
        if let Some(partial) = words.get_mut(vocabulary / 32) {
            *partial &= (1 << (vocabulary % 32)) - 1;
        }
        Self { words, vocabulary }
    }

    pub fn vocabulary(&self) -> usize {
        self.vocabulary
    }

    pub fn allows(&self, token: u32) -> bool {
        self.words.get(token as usize / 32).is_some_and(|word| word >> (token % 32) & 1 == 1)
    }

    /// The number of tokens that it allows.
    pub fn count(&self) -> usize {
        self.words.iter().map(|word| word.count_ones() as usize).sum()
    }

    /// Does nothing unless the token is allowed.
    pub fn keep_only(&mut self, token: u32) {
        if self.allows(token) {
            self.words.fill(0);
            self.words[token as usize / 32] = 1 << (token % 32);
        }
    }

    /// Does nothing if no other token is allowed. No token may be listed twice.
    pub fn remove_unless_all(&mut self, tokens: impl Iterator<Item = u32> + Clone) {
        let removed = tokens.clone().filter(|&token| self.allows(token)).count();
        if removed > 0 && removed < self.count() {
            for token in tokens {
                self.words[token as usize / 32] &= !(1 << (token % 32));
            }
        }
    }
}
