//! Finds the facts whose meaning is nearest to what a character has been asked.

use std::collections::{HashMap, HashSet};
use std::rc::{Rc, Weak};

use anyhow::Result;
use engine::{Embedding, Engine, Event, Prompt, Reply, Request};

use crate::loaded::Loaded;

/// So that a long list of facts costs no frame much, and leaves room in the engine's queue.
const MOST_AT_ONCE: usize = 32;

/// Its vector has length 1, so that a dot product is a cosine.
pub fn embedding_request(engine: &Engine, text: String) -> Request {
    let embedding = Embedding { normalize: true, ..engine.info().model.embedding };
    Request { embedding: Some(embedding), truncate: true, ..Request::new(Prompt::Text(text)) }
}

/// The vectors of a character's facts, each computed once.
#[derive(Default)]
pub struct Vectors {
    /// Another model's vectors mean something else.
    encoder: Weak<Loaded>,
    by_text: HashMap<String, Vec<f32>>,
}

pub struct Search {
    question: String,
    facts: Vec<String>,
    /// The texts that have not been looked at yet.
    waiting: Vec<String>,
    running: Vec<(String, Reply)>,
}

impl Search {
    pub fn new(question: String, mut facts: Vec<String>) -> Self {
        let mut seen = HashSet::new();
        facts.retain(|fact| !fact.is_empty() && seen.insert(fact.clone()));
        let waiting = facts.iter().chain([&question]).cloned().collect();
        Self { question, facts, waiting, running: Vec::new() }
    }

    /// The nearest `count` facts, the nearest first, once all vectors are there.
    pub fn poll(&mut self, encoder: &Rc<Loaded>, vectors: &mut Vectors, count: usize) -> Result<Option<Vec<String>>> {
        if !vectors.encoder.ptr_eq(&Rc::downgrade(encoder)) {
            *vectors = Vectors { encoder: Rc::downgrade(encoder), by_text: HashMap::new() };
            *self = Self::new(self.question.clone(), std::mem::take(&mut self.facts));
        }
        for (text, mut reply) in std::mem::take(&mut self.running) {
            match reply.try_next()? {
                Some(Event::Completed(completion)) => {
                    _ = vectors.by_text.insert(text, completion.into_result()?.embedding)
                }
                Some(Event::Piece(_)) | None => self.running.push((text, reply)),
            }
        }
        while self.running.len() < MOST_AT_ONCE
            && let Some(text) = self.waiting.pop()
        {
            if !vectors.by_text.contains_key(&text) {
                let reply = encoder.engine.start(embedding_request(&encoder.engine, text.clone()))?;
                self.running.push((text, reply));
            }
        }
        Ok(self.running.is_empty().then(|| self.nearest(vectors, count)))
    }

    fn nearest(&self, vectors: &mut Vectors, count: usize) -> Vec<String> {
        let asked = &vectors.by_text[&self.question];
        let cosine = |fact: &String| vectors.by_text[fact].iter().zip(asked).map(|(a, b)| a * b).sum::<f32>();
        let mut ranked: Vec<(f32, &String)> = self.facts.iter().map(|fact| (cosine(fact), fact)).collect();
        ranked.sort_by(|a, b| b.0.total_cmp(&a.0));

        // The question's vector goes, with those of facts that the character no longer has.
        let kept: HashSet<&String> = self.facts.iter().collect();
        vectors.by_text.retain(|text, _| kept.contains(text));
        ranked.into_iter().take(count).map(|(_, fact)| fact.clone()).collect()
    }
}
