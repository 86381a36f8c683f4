//! Lists whose items may come in any order, each at most once. A rule's parameter has a bit for each item that has come.

use super::{Count, Lark, Rule};

#[derive(Clone, Copy)]
pub struct Item {
    pub rule: Rule,
    pub is_required: bool,
}

#[derive(Clone)]
pub struct Unordered {
    /// No more than [`Unordered::MAX_ITEMS`].
    pub items: Vec<Item>,
    /// How many of the items come. At least that many must be possible.
    pub count: Count,
    /// Any number of these may follow them.
    pub other: Option<Rule>,
    pub separator: Rule,
}

impl Unordered {
    pub const MAX_ITEMS: usize = u64::BITS as usize;

    /// Returns the name of its rule. `name_of` gives `None` for a rule that no text fits.
    pub(super) fn write(&self, lark: &mut Lark, mut name_of: impl FnMut(Rule, &mut Lark) -> Option<String>) -> String {
        let separator = name_of(self.separator, lark).expect("a separator is plain text");
        let other = self.other.and_then(|other| name_of(other, lark));
        let others = other.map(|other| lark.rule(&format!("{other} ({separator} {other})*")));
        // The required ones take the lowest bits.
        let mut items = self.items.clone();
        items.sort_by_key(|item| !item.is_required);
        let required = items.iter().filter(|item| item.is_required).count();
        let names: Vec<String> = items.iter().filter_map(|item| name_of(item.rule, lark)).collect();
        let most = self.count.most.unwrap_or(u64::MAX).min(names.len() as u64);

        let rest = lark.new_rule_name();
        let mut first_ways = Vec::new();
        let mut later_ways = Vec::new();
        for (bit, name) in names.iter().enumerate().filter(|_| most > 0) {
            first_ways.push(format!("{name} {rest}::{:#x}", 1u64 << bit));
            let is_free = format!("and(bit_clear({bit}), bit_count_lt(_, {most}))");
            later_ways.push(format!("{separator} {name} {rest}::set_bit({bit}) %if {is_free}"));
        }
        let mut may_end = format!("bit_count_ge(_, {})", self.count.least);
        if required > 0 {
            may_end = format!("and({may_end}, is_ones([0:{required}]))");
        }
        later_ways.push(format!("{} %if {may_end}", Lark::NOTHING));
        later_ways.extend(others.iter().map(|others| format!("{separator} {others} %if {may_end}")));
        if !first_ways.is_empty() {
            lark.define(&format!("{rest}::_ "), &later_ways.join(" | "));
        }
        if required == 0 && self.count.least == 0 {
            first_ways.push(Lark::NOTHING.into());
            first_ways.extend(others);
        }
        lark.rule(&first_ways.join(" | "))
    }
}
