//! A request once it has been checked and tokenized: what its sequences share, and what they are to do.

use std::sync::Arc;

use super::grammars::NamedGrammar;
use crate::filter::FilterSettings;
use crate::kv::Scope;
use crate::model::{Classifier, Embedding, Pooling};
use crate::sample::{Penalties, Sampling, Speculation};
use crate::sched::{Job, PromptOutputs, RequestId};
use crate::tools::Toolset;

pub enum Task {
    /// A sequence for each reply.
    Generate(Arc<Generation>),
    /// A sequence for each continuation, which it follows the prompt with.
    Score {
        continuations: Vec<Vec<u32>>,
    },
    Embed(Embedding),
    /// A sequence for each document.
    Rerank {
        pairs: Vec<Pair>,
        classifier: Arc<Classifier>,
    },
}

/// A query and a document, as a reranker reads them.
pub struct Pair {
    pub tokens: Vec<u32>,
    /// See [`crate::backend::Span::second_segment`].
    pub second_segment: Option<usize>,
}

/// How replies are made. The fields are those of [`super::Request`], with the defaults filled in.
pub struct Generation {
    pub replies: usize,
    pub max_tokens: Option<usize>,
    pub min_tokens: usize,
    pub ignore_eos: bool,
    pub stops: Vec<String>,
    pub stop_tokens: Vec<u32>,
    pub max_reasoning_tokens: Option<usize>,
    pub filter: Option<Arc<FilterSettings>>,
    pub sampling: Sampling,
    pub seed: u64,
    pub penalties: Penalties,
    pub logit_bias: Vec<(u32, f32)>,
    pub speculation: Speculation,
    pub stream: bool,
    pub stream_reasoning: bool,
    pub stream_tool_calls: bool,
    pub logprobs: bool,
    pub top_logprobs: usize,
    pub prompt_logprobs: bool,
    /// Whether the reply opens a chat's message. One that continues a message is read as raw text is.
    pub is_chat: bool,
    /// For a constraint, tools or both. Only its source is kept here, so a waiting request holds no grammar state.
    pub grammar: Option<Arc<NamedGrammar>>,
    pub has_constraint: bool,
    pub toolset: Option<Arc<Toolset>>,
}

impl Task {
    pub fn sequences(&self) -> usize {
        match self {
            Self::Generate(generation) => generation.replies,
            Self::Score { continuations } => continuations.len(),
            Self::Embed(_) => 1,
            Self::Rerank { pairs, .. } => pairs.len(),
        }
    }

    pub fn grammar(&self) -> Option<&Arc<NamedGrammar>> {
        match self {
            Self::Generate(generation) => generation.grammar.as_ref(),
            Self::Score { .. } | Self::Embed(_) | Self::Rerank { .. } => None,
        }
    }

    pub fn second_segment(&self, index: usize) -> Option<usize> {
        if let Self::Rerank { pairs, .. } = self { pairs[index].second_segment } else { None }
    }

    /// The most tokens that follow the prompt in any sequence; `None` for replies of unstated length.
    pub fn most_tokens_after_prompt(&self) -> Option<usize> {
        match self {
            Self::Generate(generation) => generation.max_tokens,
            Self::Score { continuations } => continuations.iter().map(Vec::len).max(),
            Self::Embed(_) | Self::Rerank { .. } => Some(0),
        }
    }
}

pub struct Prepared {
    pub id: RequestId,
    pub task: Task,
    /// The prompt, if there are sequences after the first that need their own copy.
    pub spare_prompt: Vec<u32>,
    pub prompt_len: usize,
    /// How many of the prompt's first tokens an embedding leaves out. At least one token is left.
    pub unpooled_tokens: usize,
    pub context_tokens: usize,
    /// Whether the model is one, and so computes each sequence whole.
    pub is_for_encoder: bool,
    pub priority: i32,
    pub arrival_us: u64,
    pub scope: Scope,
    pub pin: bool,
    pub dropped_messages: usize,
}

impl Prepared {
    /// The job of the sequence at `index`, from a copy of the prompt.
    pub fn job(&self, index: usize, mut tokens: Vec<u32>) -> Job {
        let last = self.prompt_len - 1;
        let mut max_tokens = Some(0);
        let prompt_outputs = match &self.task {
            Task::Generate(generation) => {
                max_tokens = generation.max_tokens;
                if generation.prompt_logprobs { PromptOutputs::ScoredFrom(0) } else { PromptOutputs::Last }
            }
            Task::Score { continuations } => {
                tokens.extend(&continuations[index]);
                PromptOutputs::ScoredFrom(last)
            }
            Task::Embed(_) if self.is_for_encoder => PromptOutputs::Whole,
            Task::Embed(Embedding { pooling: Pooling::Last, .. }) => PromptOutputs::PooledFrom(last),
            Task::Embed(_) => PromptOutputs::PooledFrom(self.unpooled_tokens),
            Task::Rerank { pairs, .. } => {
                tokens.clone_from(&pairs[index].tokens);
                PromptOutputs::Whole
            }
        };
        Job {
            prompt_len: tokens.len(),
            max_len: self.context_tokens.min(tokens.len().saturating_add(max_tokens.unwrap_or(usize::MAX))),
            tokens,
            draft: Vec::new(),
            priority: self.priority,
            arrival_us: self.arrival_us,
            prompt_outputs,
            scope: self.scope,
        }
    }

    /// The longest sequence that every budget must leave room for. A reply of unstated length is promised its start.
    pub fn promised_tokens(&self) -> usize {
        self.context_tokens.min(self.prompt_len.saturating_add(self.task.most_tokens_after_prompt().unwrap_or(1)))
    }
}
