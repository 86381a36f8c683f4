//! Renders a chat template as transformers does, with bounded work and output.

use std::collections::BTreeMap;
use std::io;
use std::sync::OnceLock;

use minijinja::syntax::SyntaxConfig;
use minijinja::{AutoEscape, Environment, ErrorKind, Value, tests};

use super::{MAX_TEXT_BYTES, NamedToken, nesting, strftime, tojson};
use crate::error::{ensure, error};
use crate::{Error, Result, interrupt};

const NAME: &str = "chat template";
const MAX_SOURCE_BYTES: usize = 1 << 20;
/// A unit pays for one instruction or about 64 bytes, so this bounds memory too.
const MAX_FUEL: u64 = 4_000_000;
const MAX_RECURSION: usize = 100;

pub struct Template {
    pub(super) source: String,
    /// Such as `bos_token`, with their spellings.
    named_tokens: Vec<NamedToken>,
    /// Compiled on first use: a faulty template then fails only chats, and the compiler's thread-locals, which would
    /// keep the library from unloading, belong to the thread that prepares requests and not to the host's.
    compiled: OnceLock<Result<Environment<'static>>>,
}

impl Template {
    pub fn new(source: &str, named_tokens: Vec<NamedToken>) -> Result<Self> {
        ensure!(source.len() <= MAX_SOURCE_BYTES, BadFile, "the chat template is over {MAX_SOURCE_BYTES} bytes");
        Ok(Self { source: source.to_owned(), named_tokens, compiled: OnceLock::new() })
    }

    pub(super) fn render(&self, variables: BTreeMap<String, Value>) -> Result<String> {
        let faulty = |cause| error!(BadFile, "the chat template is faulty: {cause}");
        let environment =
            self.compiled.get_or_init(|| self.compile().map_err(faulty)).as_ref().map_err(Error::clone)?;
        let mut output = BoundedOutput(Vec::new());
        let template = environment.get_template(NAME).map_err(faulty)?;
        let rendered = template.render_captured_to(Value::from_pairs(variables), &mut output);
        interrupt::check()?;
        rendered.map_err(|cause| match cause.kind() {
            ErrorKind::OutOfFuel => {
                error!(InvalidArgument, "the chat template needs over {MAX_FUEL} steps for this chat")
            }
            ErrorKind::WriteFailure => error!(InvalidArgument, "the chat template writes over {MAX_TEXT_BYTES} bytes"),
            _ => error!(InvalidArgument, "the chat template failed: {cause}"),
        })?;
        String::from_utf8(output.0).map_err(|cause| error!(Internal, "the chat template's output: {cause}"))
    }

    fn compile(&self) -> Result<Environment<'static>, minijinja::Error> {
        let mut environment = Environment::new();
        let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?;
        environment.set_syntax(syntax.clone());
        environment.add_function(nesting::COPY, nesting::shallow_copy);
        environment.add_function(nesting::CHECK, nesting::check_interrupt);
        environment.set_auto_escape_callback(|_| AutoEscape::None);
        environment.set_debug(false);
        environment.set_fuel(Some(MAX_FUEL));
        environment.set_recursion_limit(MAX_RECURSION);
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_filter("tojson", tojson::filter);
        // In Python, None is not iterable, and strings and dictionaries are sequences.
        environment.add_test("iterable", |value: &Value| !value.is_none() && tests::is_iterable(value));
        environment.add_test("sequence", |value: &Value| {
            tests::is_sequence(value) || tests::is_string(value) || tests::is_mapping(value)
        });
        environment.add_function("strftime_now", strftime::now);
        environment.add_function("raise_exception", |message: String| -> Result<Value, minijinja::Error> {
            Err(minijinja::Error::new(ErrorKind::InvalidOperation, message))
        });
        environment.add_global("add_generation_prompt", true);
        environment.add_global("tools", ());
        environment.add_global("documents", ());
        for NamedToken { name, spelling } in &self.named_tokens {
            environment.add_global(name.clone(), spelling.as_str());
        }
        environment.add_template_owned(NAME, nesting::guarded(&plain_jinja(&self.source), syntax)?)?;
        Ok(environment)
    }
}

/// Jinja reads every kind of line end as `\n`, and transformers' `generation` block only marks text for training.
fn plain_jinja(source: &str) -> String {
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    let pieces = source.split_inclusive("%}").map(|piece| {
        let (text, tag) = piece.split_at(piece.rfind("{%").unwrap_or(piece.len()));
        match tag.trim_matches(['{', '%', '}', '-', '+', ' ']) {
            "generation" => text.to_owned() + &tag.replace("generation", "if true"),
            "endgeneration" => text.to_owned() + &tag.replace("generation", "if"),
            _ => piece.to_owned(),
        }
    });
    pieces.collect()
}

/// Refuses to grow past [`MAX_TEXT_BYTES`], or after an interrupt.
pub(super) struct BoundedOutput(pub Vec<u8>);

impl io::Write for BoundedOutput {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        interrupt::check().map_err(io::Error::other)?;
        if self.0.len() + bytes.len() > MAX_TEXT_BYTES {
            return Err(io::Error::other(format!("the output is over {MAX_TEXT_BYTES} bytes")));
        }
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod unit_tests {
    use super::*;
    use crate::interrupt::Interrupt;

    #[test]
    fn loops_and_macros_stop_though_they_write_nothing() {
        let raised = Interrupt::default();
        raised.raise();
        for source in ["{% for a in [1] -%} {% endfor %}", "{% macro m() %}\n{% endmacro %}{% set a = m() %}"] {
            let environment = Template::new(source, Vec::new()).unwrap().compile().unwrap();
            let render = || environment.get_template(NAME).unwrap().render(());
            assert_eq!(render().unwrap(), "");
            assert!(raised.watch(render).unwrap_err().to_string().contains("interrupted"), "{source}");
        }
    }
}
