//! Writes grammars in llguidance's dialect of Lark, which constraints and tools all become, and bounds their size.

use std::fmt::Write;

use serde_json::{Value, json};

use crate::error::{ensure, error, within};
use crate::{Result, interrupt};

/// For a schema, an expression, a grammar, all choices together, or a list of tools.
pub const MAX_GRAMMAR_BYTES: usize = 256 << 10;
/// The time to compile an object grows with the square of its properties, and a schema can merge all of its objects.
const MAX_OBJECT_PROPERTIES: usize = 500;
const MAX_SCHEMA_PROPERTIES: usize = 4000;

/// A rule's parameter has a bit for each item that has come.
const MAX_UNORDERED_ITEMS: usize = u64::BITS as usize;

/// One of the items that [`Lark::in_any_order`] takes.
pub struct Item {
    pub rule: String,
    pub is_required: bool,
}

#[derive(Default)]
pub struct Lark {
    source: String,
    names: usize,
}

impl Lark {
    /// Any text that is not empty.
    pub const TEXT: &str = "/(?s:.+)/";
    pub const NOTHING: &str = "\"\"";

    pub fn define(&mut self, name: &str, body: &str) {
        let _ = writeln!(self.source, "{name}: {body}");
    }

    fn define_new(&mut self, stem: &str, attributes: &str, body: &str) -> String {
        self.names += 1;
        let name = format!("{stem}{}", self.names);
        self.define(&format!("{name}{attributes}"), body);
        name
    }

    /// Returns its name, as do the next three.
    pub fn rule(&mut self, body: &str) -> String {
        self.define_new("rule", "", body)
    }

    pub fn terminal(&mut self, body: &str) -> String {
        self.define_new("TERMINAL", "", body)
    }

    /// Text that matches the terminal `body`, up to and with the first `end`.
    pub fn until(&mut self, body: &str, end: &str) -> String {
        self.shortest(&format!("{body} {}", Self::literal(end)))
    }

    /// Text that ends as soon as it matches the terminal `body`.
    pub fn shortest(&mut self, body: &str) -> String {
        self.define_new("until", "[lazy]", body)
    }

    /// A name for a rule that is defined later.
    pub fn reserve_rule(&mut self) -> Result<String> {
        self.check_size()?;
        self.names += 1;
        Ok(format!("rule{}", self.names))
    }

    fn check_size(&self) -> Result<()> {
        let most = 16 * MAX_GRAMMAR_BYTES;
        ensure!(self.source.len() <= most, InvalidArgument, "the grammar grows past {most} bytes");
        Ok(())
    }

    /// Each item at most once and then any number of `other`, with separators between them. Very many items come in
    /// their own order.
    pub fn in_any_order(&mut self, mut items: Vec<Item>, other: Option<&str>, separator: &str) -> String {
        let others = other.map(|other| self.rule(&format!("{other} ({separator} {other})*")));
        if !(2..=MAX_UNORDERED_ITEMS).contains(&items.len()) {
            items.extend(others.map(|rule| Item { rule, is_required: false }));
            return self.in_order(items, separator);
        }
        items.sort_by_key(|item| !item.is_required);
        let required = items.iter().filter(|item| item.is_required).count();
        self.names += 1;
        let rest = format!("rest{}", self.names);
        let mut first_ways = Vec::new();
        let mut later_ways = Vec::new();
        for (bit, Item { rule, .. }) in items.iter().enumerate() {
            first_ways.push(format!("{rule} {rest}::{:#x}", 1u64 << bit));
            later_ways.push(format!("{separator} {rule} {rest}::set_bit({bit}) %if bit_clear({bit})"));
        }
        let may_end = if required == 0 { String::new() } else { format!("%if is_ones([0:{required}])") };
        later_ways.push(format!("{} {may_end}", Self::NOTHING));
        later_ways.extend(others.iter().map(|others| format!("{separator} {others} {may_end}")));
        if required == 0 {
            first_ways.push(Self::NOTHING.into());
            first_ways.extend(others);
        }
        self.define(&format!("{rest}::_ "), &later_ways.join(" | "));
        self.rule(&first_ways.join(" | "))
    }

    fn in_order(&mut self, items: Vec<Item>, separator: &str) -> String {
        // The items from one on: when none has been written yet, and when each needs a separator.
        let mut first = Self::NOTHING.to_owned();
        let mut later = Self::NOTHING.to_owned();
        for Item { rule, is_required } in items.into_iter().rev() {
            let present = format!("{rule} {later}");
            let or_absent = |rest: &str| if is_required { String::new() } else { format!("| {rest}") };
            first = self.rule(&format!("{present} {}", or_absent(&first)));
            later = self.rule(&format!("{separator} {present} {}", or_absent(&later)));
        }
        first
    }

    /// As [`Lark::json`], but the spaces may be left out.
    pub fn json_or_compact(&mut self, schema: &Value) -> Result<String> {
        let mut schema = if schema.is_object() { schema.clone() } else { json!({"allOf": [schema]}) };
        schema["x-guidance"] = json!({"item_separator": ", ?", "key_separator": ": ?"});
        self.json(&schema)
    }

    /// A value that fits a schema. It has one space after each `,` and `:`, and no other: that bounds the white space,
    /// and lets the text between two values be fed in bulk.
    pub fn json(&mut self, schema: &Value) -> Result<String> {
        interrupt::check()?;
        let mut schema = match schema {
            Value::Object(_) => schema.clone(),
            Value::Bool(_) => json!({"allOf": [schema]}),
            _ => return Err(error!(InvalidArgument, "a schema must be an object")),
        };
        let mut layout = json!({"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": false});
        if let Some(own) = schema.get("x-guidance") {
            llguidance::json_merge(&mut layout, own);
        }
        schema["x-guidance"] = layout;
        let name = self.rule(&format!("%json {schema}"));
        self.check_size()?;
        Ok(name)
    }

    pub fn literal(text: &str) -> String {
        Value::from(text).to_string().replace('\x7f', "\\u007f")
    }

    pub fn token(token: u32) -> String {
        format!("<[{token}]>")
    }

    /// One of `texts`, as a terminal's body.
    pub fn one_of<'a>(texts: impl IntoIterator<Item = &'a str>) -> String {
        format!("({})", texts.into_iter().map(Self::literal).collect::<Vec<_>>().join(" | "))
    }

    pub fn repeats(least: u64, most: Option<u64>) -> String {
        most.map_or_else(|| format!("{{{least},}}"), |most| format!("{{{least},{most}}}"))
    }

    pub fn starting_with(mut self, body: &str) -> String {
        self.define("start", body);
        self.source
    }
}

pub fn check_size(name: &str, bytes: usize) -> Result<()> {
    ensure!(bytes <= MAX_GRAMMAR_BYTES, InvalidArgument, "{name} has {bytes} bytes; the limit is {MAX_GRAMMAR_BYTES}");
    Ok(())
}

/// Refuses a schema that has too many properties; returns how many it has.
pub fn check_properties(schema: &Value) -> Result<usize> {
    let listed = schema["properties"].as_object().map_or(0, |properties| properties.len());
    let own = listed.max(schema["required"].as_array().map_or(0, Vec::len));
    within("the number of an object's properties", own, 0, MAX_OBJECT_PROPERTIES)?;
    let members = schema.as_object().into_iter().flat_map(|members| members.values());
    let inner = members.chain(schema.as_array().into_iter().flatten()).map(check_properties);
    let all = own + inner.sum::<Result<usize>>()?;
    within("the number of a schema's properties", all, 0, MAX_SCHEMA_PROPERTIES).map(|()| all)
}
