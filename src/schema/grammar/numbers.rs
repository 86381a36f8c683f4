//! Expressions for the numbers between two bounds. Each has a limit on its digits, or a small model may never end it.
//!
//! Numbers are counted in *units* of the last decimal place that may be written.

use serde_json::{Number, Value, json};

use super::cases::Case;
use super::conditions::{Bound, Condition, Types};

/// As many as tell any two doubles apart.
const PLACES: u32 = 17;
/// Units have up to this many digits. A bound that has more counts as none.
const MAX_DIGITS: u32 = 37;
const FAR: i128 = 10i128.pow(MAX_DIGITS);
/// Without a bound, the whole part fits in 64 bits.
const USUAL_REACH: i128 = i64::MAX as i128;
/// A multiple has this many units at most, so that a double holds it exactly enough to be divided.
const MULTIPLES_REACH: i128 = 10i128.pow(15) - 1;
const MAX_EXPONENT: i32 = 299;
/// Up to this many multiples are listed.
const MAX_LISTED: i128 = 256;
/// The lexer has a state for each remainder.
const MAX_STEP_UNITS: i128 = 1024;

pub enum Numbers {
    None,
    Regex(String),
    /// Those in a range that have one of some endings.
    Ending {
        range: String,
        endings: String,
    },
    /// A schema for llguidance, whose lexer can divide.
    Multiples(Value),
}

pub struct Limits<'a> {
    lower: Vec<&'a Bound>,
    upper: Vec<&'a Bound>,
    steps: Vec<&'a Number>,
    is_integer: bool,
}

/// The numbers that can be written: multiples of `step` units.
#[derive(Clone, Copy)]
struct Grid {
    places: u32,
    step: i128,
}

fn float(number: &Number) -> f64 {
    number.as_f64().unwrap_or_default()
}

/// Without an exponent.
fn decimal(number: &Number) -> String {
    if number.is_f64() { float(number).to_string() } else { number.to_string() }
}

/// A decimal in units, rounded up, and no further from zero than [`FAR`].
fn units_above(decimal: &str, places: u32) -> i128 {
    let digits = decimal.trim_start_matches('-');
    let (whole, fraction) = digits.split_once('.').unwrap_or((digits, ""));
    let (kept, dropped) = fraction.split_at(fraction.len().min(places as usize));
    let size = format!("{whole}{kept:0<0$}", places as usize).parse().unwrap_or(FAR).min(FAR);
    if decimal.starts_with('-') { -size } else { size + i128::from(dropped.bytes().any(|digit| digit != b'0')) }
}

fn greatest_common_divisor(a: i128, b: i128) -> i128 {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}

impl Bound {
    /// The nearest double on its allowed side. `sign` is 1 for a lower bound, and -1 for an upper one, which is mirrored.
    fn nearest(&self, sign: i8) -> f64 {
        let value = float(&self.value) * f64::from(sign);
        if self.is_exclusive { value.next_up().min(f64::MAX) } else { value }
    }

    /// The same in units. A reader rounds what is written to a double, which must not be the excluded one.
    fn nearest_units(&self, sign: i8, places: u32) -> i128 {
        match self.value.as_i128() {
            Some(whole) if places == 0 => whole * i128::from(sign) + i128::from(self.is_exclusive),
            _ => units_above(&self.nearest(sign).to_string(), places),
        }
    }
}

impl<'a> Limits<'a> {
    pub fn of(case: &'a Case) -> Self {
        let is_integer = !case.types.has_any(Types::FRACTION);
        let mut limits = Self { lower: Vec::new(), upper: Vec::new(), steps: Vec::new(), is_integer };
        for fact in case.facts() {
            match fact {
                Condition::Minimum(bound) => limits.lower.push(bound),
                Condition::Maximum(bound) => limits.upper.push(bound),
                Condition::MultipleOf(step) => limits.steps.push(step),
                _ => {}
            }
        }
        limits
    }

    fn least(&self) -> f64 {
        self.lower.iter().map(|bound| bound.nearest(1)).fold(f64::NEG_INFINITY, f64::max)
    }

    fn most(&self) -> f64 {
        self.upper.iter().map(|bound| -bound.nearest(-1)).fold(f64::INFINITY, f64::min)
    }

    pub fn may_allow(&self, number: &Number) -> bool {
        let is_multiple = |step: &&Number| match (number.as_i128(), step.as_i128()) {
            (Some(number), Some(step)) => number % step == 0,
            _ => true,
        };
        (self.least()..=self.most()).contains(&float(number)) && self.steps.iter().all(is_multiple)
    }

    /// `None` if any decimal will do, or the steps have too many digits to follow.
    fn grid_of_steps(&self) -> Option<Grid> {
        let steps: Vec<String> = self.steps.iter().map(|step| decimal(step)).collect();
        let places = steps.iter().map(|step| step.split_once('.').map_or(0, |(_, fraction)| fraction.len())).max()?;
        let places = u32::try_from(places).ok().filter(|&places| places < PLACES)?;
        let mut grid = Grid { places, step: if self.is_integer { 10i128.pow(places) } else { 1 } };
        for step in steps {
            let units = units_above(&step, places);
            let common = (grid.step / greatest_common_divisor(grid.step, units)).checked_mul(units);
            grid.step = common.filter(|&common| common <= MULTIPLES_REACH)?;
        }
        while grid.places > 0 && grid.step % 10 == 0 {
            grid = Grid { places: grid.places - 1, step: grid.step / 10 };
        }
        Some(grid)
    }

    fn plain_grid(&self) -> Grid {
        // A range that lies near zero keeps as many digits after its leading zeros.
        let zeros = -libm::log10(self.least().abs().max(self.most().abs()));
        let places = if self.is_integer { 0 } else { (PLACES + zeros.clamp(0.0, 20.0) as u32).min(MAX_DIGITS) };
        Grid { places, step: 1 }
    }

    /// The first and last units that may be written. `reach` stands in for a bound that is missing.
    fn range(&self, grid: Grid, reach: i128) -> (i128, i128) {
        let nearest = |bounds: &[&Bound], sign: i8| {
            bounds.iter().map(|bound| bound.nearest_units(sign, grid.places)).max().filter(|&units| units > -FAR)
        };
        let first = nearest(&self.lower, 1);
        let last = nearest(&self.upper, -1).map(|mirrored| -mirrored);
        let beyond = |other: i128| reach.max(other.saturating_mul(10)).min(FAR - 1);
        (first.unwrap_or_else(|| -beyond(-last.unwrap_or(0))), last.unwrap_or_else(|| beyond(first.unwrap_or(0))))
    }

    pub fn numbers(&self, may_divide: bool) -> Numbers {
        if self.least() > self.most() {
            return Numbers::None;
        }
        if let Some(grid) = self.grid_of_steps() {
            return self.multiples(grid, may_divide);
        }
        let grid = self.plain_grid();
        let (first, last) = self.range(grid, USUAL_REACH.saturating_mul(10i128.pow(grid.places)));
        let mut options = signed_range(first, last, grid.places);
        if !self.is_integer {
            let is_only_way = options.is_empty();
            options.extend(with_exponent(self.least(), self.most(), is_only_way));
            options.extend(with_exponent(-self.most(), -self.least(), is_only_way).map(|size| format!("-{size}")));
        }
        if options.is_empty() {
            // The range lies beyond the digits, or between two units.
            let ends = [self.least(), self.most()].into_iter();
            let ends = ends.filter(|end| end.is_finite() && (!self.is_integer || end.fract() == 0.0));
            options.extend(ends.map(|end| regex_syntax::escape(&end.to_string())));
        }
        if options.is_empty() { Numbers::None } else { Numbers::Regex(options.join("|")) }
    }

    fn multiples(&self, grid: Grid, may_divide: bool) -> Numbers {
        let Grid { places, step } = grid;
        let (first, last) = self.range(grid, MULTIPLES_REACH);
        let first = first + (-first).rem_euclid(step);
        let last = last - last.rem_euclid(step);
        if first > last {
            return Numbers::None;
        }
        if step > 1 && (last - first) / step < MAX_LISTED {
            let each = (0..=(last - first) / step).map(|index| first + index * step);
            let options: Vec<String> = each.flat_map(|units| signed_range(units, units, places)).collect();
            return Numbers::Regex(options.join("|"));
        }
        let range = signed_range(first, last, places).join("|");
        if let Some(endings) = endings_of_multiples(grid).filter(|_| step > 1) {
            return Numbers::Ending { range, endings };
        }
        let reach = MULTIPLES_REACH - MULTIPLES_REACH % step;
        if step > 1 && step <= MAX_STEP_UNITS && may_divide && first < reach && last > -reach {
            let number = |units: i128| units.clamp(-reach, reach) as f64 / libm::pow(10.0, places as f64);
            let kind = if places == 0 { "integer" } else { "number" };
            return Numbers::Multiples(json!({
                "type": kind, "minimum": number(first), "maximum": number(last), "multipleOf": number(step),
                "x-guidance": {"whitespace_flexible": false},
            }));
        }
        Numbers::Regex(range)
    }
}

/// The multiples of a step that divides a power of ten, such as 5 or 0.25, can be told by their last digits.
fn endings_of_multiples(Grid { places, step }: Grid) -> Option<String> {
    let digits = (places..=PLACES).find(|&digits| 10i128.pow(digits) % step == 0)?;
    let count = Some(10i128.pow(digits) / step).filter(|&count| count <= MAX_LISTED)?;
    let mut options = Vec::new();
    for units in (0..count).map(|index| index * step) {
        let padded = format!("{units:00$}", digits as usize).into_bytes();
        options.push(format!("[0-9]+{}", same_length(&padded, &padded, places as usize)));
        options.extend(unsigned_range(units, units, places));
    }
    Some(format!("-?({})", options.join("|")))
}

/// Positive numbers such as `6.02e23`, in a range that is too wide for plain digits. Whatever comes before the exponent
/// is in the range too, unless there is no other way, so that a model is not led into an exponent that it did not mean.
fn with_exponent(least: f64, most: f64, is_only_way: bool) -> Option<String> {
    if most < USUAL_REACH as f64 || (least > 1.0 && !is_only_way) {
        return None;
    }
    let lowest = libm::log10(least.max(f64::MIN_POSITIVE)).ceil().max(-f64::from(MAX_EXPONENT)) as i128;
    let highest = (libm::log10(most).floor() - 1.0).min(f64::from(MAX_EXPONENT)) as i128;
    let below_zero = unsigned_range(1, -lowest, 0).map(|size| format!("-0?{size}"));
    let others = unsigned_range(lowest.max(0), highest, 0).map(|size| format!(r"\+?0?{size}"));
    let exponents: Vec<String> = below_zero.into_iter().chain(others).collect();
    (!exponents.is_empty()).then(|| format!(r"[1-9](\.[0-9]{{1,{PLACES}}})?[eE]({})", exponents.join("|")))
}

/// An expression for each sign that occurs.
fn signed_range(first: i128, last: i128, places: u32) -> Vec<String> {
    let negative = unsigned_range((-last).max(1), -first, places).map(|size| format!("-{size}"));
    negative.into_iter().chain(unsigned_range(first.max(0), last, places)).collect()
}

fn unsigned_range(first: i128, last: i128, places: u32) -> Option<String> {
    if first > last {
        return None;
    }
    let places = places as usize;
    let [first, last] = [first, last].map(|units| format!("{units:00$}", places + 1).into_bytes());
    if first.len() == last.len() {
        return Some(same_length(&first, &last, places));
    }
    let smallest_of_longest = [&b"1"[..], &vec![b'0'; last.len() - 1]].concat();
    let mut options =
        vec![same_length(&first, &vec![b'9'; first.len()], places), same_length(&smallest_of_longest, &last, places)];
    if last.len() - first.len() > 1 {
        let fewest = first.len() - places;
        let most = last.len() - places - 2;
        options.push(format!("[1-9][0-9]{{{fewest},{most}}}{}", any_digits(places, places)));
    }
    Some(format!("({})", options.join("|")))
}

/// The last `count` digits of a number, whatever they are. Zeros at the end of a fraction may be left out.
fn any_digits(count: usize, places: usize) -> String {
    match count {
        0 => String::new(),
        _ if count < places => format!("[0-9]{{0,{count}}}"),
        _ if count == places => format!(r"(\.[0-9]{{1,{count}}})?"),
        _ => format!("[0-9]{{{}}}{}", count - places, any_digits(places, places)),
    }
}

/// The last digits of a number, from `first` to `last`.
fn same_length(first: &[u8], last: &[u8], places: usize) -> String {
    let are_all = |digits: &[u8], digit: u8| digits.iter().all(|&other| other == digit);
    let count = first.len();
    if are_all(first, b'0') && are_all(last, b'9') {
        return any_digits(count, places);
    }
    let starting = |digit: u8, first, last| format!("{}{}", digit as char, same_length(first, last, places));
    let zeros = vec![b'0'; count - 1];
    let nines = vec![b'9'; count - 1];
    let mut options = Vec::new();
    if first[0] == last[0] {
        options.push(starting(first[0], &first[1..], &last[1..]));
    } else {
        options.push(starting(first[0], &first[1..], &nines));
        options.push(starting(last[0], &zeros, &last[1..]));
    }
    if last[0] - first[0] > 1 {
        options.push(format!(
            "[{}-{}]{}",
            (first[0] + 1) as char,
            (last[0] - 1) as char,
            any_digits(count - 1, places)
        ));
    }
    let point = if count == places { r"\." } else { "" };
    let optional = if count <= places && are_all(first, b'0') { "?" } else { "" };
    format!("({point}({})){optional}", options.join("|"))
}
