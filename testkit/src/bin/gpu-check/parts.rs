//! Everything that the program can do, by name.

use engine::Device;
use engine::backend::{Backend, Likeness};
use engine::system::default_threads;
use testkit::checks::{self, Check, Outcome, Pair};
use testkit::{gpu_checks, request_checks};

use crate::subjects::{Family, Sizes, Subject};
use crate::{card, cores, frames, races, sanitizer, shapes, speed, tiers, torch};

pub struct Part {
    /// A path, whose leading pieces name the groups that it is in.
    pub name: String,
    work: Box<dyn Fn() -> Outcome>,
}

/// From best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    Passed,
    Skipped,
    Failed,
}

impl Verdict {
    pub fn exit_code(self) -> u8 {
        match self {
            Self::Passed => 0,
            Self::Failed => 1,
            Self::Skipped => 77,
        }
    }
}

/// The error of a part that cannot run on this machine.
#[derive(Debug)]
pub struct Skipped(pub String);

impl std::fmt::Display for Skipped {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str(&self.0)
    }
}

impl std::error::Error for Skipped {}

impl Part {
    fn new(name: impl Into<String>, work: impl Fn() -> Outcome + 'static) -> Self {
        Self { name: name.into(), work: Box::new(work) }
    }

    pub fn is_in(&self, group: &str) -> bool {
        self.name.strip_prefix(group).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
    }

    /// Prints why, unless it passed. A model that does not fit the card is not measured, which is no failure.
    pub fn run(&self) -> Verdict {
        let Err(error) = (self.work)() else { return Verdict::Passed };
        println!("{}: {error}", self.name);
        let kind = error.downcast_ref::<engine::Error>().map(|error| error.kind);
        let is_too_large = kind == Some(engine::ErrorKind::OutOfMemory) && self.is_in("speed");
        if is_too_large || error.is::<Skipped>() { Verdict::Skipped } else { Verdict::Failed }
    }
}

pub fn against_the_cpu(check: impl FnOnce(&mut Pair) -> Outcome) -> Outcome {
    let subject = &mut card::open()?;
    let same_floats = subject.likeness() == Likeness::Whole;
    check(&mut Pair { subject, trusted: &mut card::cpu(default_threads())?, same_floats })
}

/// What finds faults comes before what measures.
pub fn all(sizes: &'static Sizes) -> Vec<Part> {
    let mut parts = vec![Part::new("card", || card::describe(sizes))];
    for (name, check) in checks::ALL.into_iter().chain(request_checks::ALL).chain(gpu_checks::ALL) {
        let name = name.to_lowercase().replace(' ', "-");
        parts.push(Part::new(format!("check/ops/{name}"), move || against_the_cpu(check)));
    }
    let every_type: Check = |pair| gpu_checks::with_each_variant(pair, checks::quantized_types);
    parts.push(Part::new("check/ops/quantized-types", move || against_the_cpu(every_type)));
    parts.push(Part::new("check/tiers", tiers::check));

    type SubjectCheck = fn(&Subject, &Sizes) -> Outcome;
    let by_subject: [(&str, SubjectCheck); 3] =
        [("self-test", shapes::self_test), ("shapes", shapes::check), ("races", races::check)];
    for (group, check) in by_subject {
        for subject in sizes.subjects {
            parts.push(Part::new(format!("check/{group}/{}", subject.name), move || check(subject, sizes)));
        }
    }
    let is_cuda = card::target().device == Device::Cuda;
    for tool in sanitizer::TOOLS.into_iter().filter(|_| is_cuda) {
        parts.push(Part::new(format!("sanitize/{tool}"), move || sanitizer::check(tool, sizes)));
    }

    parts.push(Part::new("speed/frames", || frames::measure(&sizes.subjects[0], sizes)));
    for subject in sizes.subjects {
        for &mix in subject.mixes() {
            let name = format!("speed/{}/{}", subject.name, mix.name().to_lowercase());
            parts.push(Part::new(name, move || speed::measure(subject, mix, sizes)));
        }
        if is_cuda && matches!(subject.family, Family::Dense) {
            parts.push(Part::new(format!("speed/{}/torch", subject.name), move || torch::measure(subject, sizes)));
        }
    }
    parts.push(Part::new("speed/cpu", || cores::measure(&sizes.subjects[0], sizes)));
    parts
}
