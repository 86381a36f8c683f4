//! Finds what a `$ref` names within its own document. Nothing is ever fetched.

use std::collections::{BTreeMap, HashMap};

use jsonschema::uri;
use serde_json::Value;

use super::pointer_to;

/// The address of a document that gives none.
const NAMELESS: &str = "schema://nameless/";
/// Their values are data, in which an `$id` means nothing.
const DATA_KEYWORDS: [&str; 4] = ["const", "enum", "default", "examples"];
/// Their values' keys are names, and no keywords.
const NAMING_KEYWORDS: [&str; 6] =
    ["properties", "patternProperties", "$defs", "definitions", "dependencies", "dependentSchemas"];

/// For each name of a dynamic anchor, the place of the outermost one on the way to a schema. `$recursiveAnchor` has the
/// empty name.
pub type DynamicScope = BTreeMap<String, String>;

pub enum Target {
    /// A JSON pointer.
    Here(String),
    /// In another document.
    External,
    Missing,
}

/// A part of the document that has an address of its own.
#[derive(Default)]
struct Resource {
    address: String,
    anchors: HashMap<String, String>,
    dynamic_anchors: DynamicScope,
}

pub struct References<'a> {
    document: &'a Value,
    /// By their places.
    resources: HashMap<String, Resource>,
    places: HashMap<String, String>,
}

impl<'a> References<'a> {
    pub fn new(document: &'a Value) -> Self {
        let mut references = Self { document, resources: HashMap::new(), places: HashMap::new() };
        references.add_resource("", NAMELESS.to_owned());
        references.index(document, "", "");
        references
    }

    fn add_resource(&mut self, place: &str, address: String) {
        self.places.entry(address.clone()).or_insert_with(|| place.to_owned());
        self.resources.insert(place.to_owned(), Resource { address, ..Resource::default() });
    }

    /// `outer` is the place of the resource that `value` lies in.
    fn index(&mut self, value: &Value, place: &str, outer: &str) {
        if let Value::Array(items) = value {
            for (index, item) in items.iter().enumerate().filter(|(_, item)| item.is_object()) {
                self.index(item, &format!("{place}/{index}"), outer);
            }
        }
        let Value::Object(members) = value else { return };
        let id = value["$id"].as_str().or(value["id"].as_str()).unwrap_or_default();
        let (path, anchor) = id.split_once('#').unwrap_or((id, ""));
        let address = self.resolve(outer, path).filter(|address| !self.places.contains_key(address));
        let own = if address.is_some() { place } else { outer };
        if let Some(address) = address {
            self.add_resource(place, address);
        }

        let resource = self.resources.get_mut(own).expect("it has been added");
        let dynamic = value["$dynamicAnchor"].as_str().or((value["$recursiveAnchor"] == true).then_some(""));
        resource.dynamic_anchors.extend(dynamic.map(|name| (name.to_owned(), place.to_owned())));
        for name in [Some(anchor), value["$anchor"].as_str(), dynamic].into_iter().flatten() {
            resource.anchors.entry(name.to_owned()).or_insert_with(|| place.to_owned());
        }

        for (key, member) in members.iter().filter(|(_, member)| member.is_object() || member.is_array()) {
            let place = pointer_to(place, key);
            if NAMING_KEYWORDS.contains(&key.as_str()) {
                for (name, schema) in member.as_object().into_iter().flatten() {
                    self.index(schema, &pointer_to(&place, name), own);
                }
            } else if !DATA_KEYWORDS.contains(&key.as_str()) {
                self.index(member, &place, own);
            }
        }
    }

    fn resolve(&self, resource: &str, path: &str) -> Option<String> {
        let base = &self.resources[resource].address;
        if path.is_empty() {
            return Some(base.clone());
        }
        Some(uri::resolve_against(&uri::from_str(base).ok()?.borrow(), path).ok()?.as_str().to_owned())
    }

    /// The place of the innermost resource around a place.
    fn resource_around<'p>(&self, mut place: &'p str) -> &'p str {
        while !self.resources.contains_key(place) {
            place = place.rsplit_once('/').map_or("", |(parent, _)| parent);
        }
        place
    }

    /// The scope once the schema at `place` has been entered.
    pub fn enter(&self, place: &str, outer: &DynamicScope) -> DynamicScope {
        let mut scope = self.resources[self.resource_around(place)].dynamic_anchors.clone();
        scope.extend(outer.clone());
        scope
    }

    /// What the `$ref` of the schema at `place` names.
    pub fn find(&self, reference: &str, place: &str) -> Target {
        let (path, fragment) = reference.split_once('#').unwrap_or((reference, ""));
        let address = self.resolve(self.resource_around(place), path);
        let Some(resource) = address.and_then(|address| self.places.get(&address)) else { return Target::External };
        let decoded = percent_encoding::percent_decode_str(fragment).decode_utf8_lossy();
        // Many schemas give each part an id, and still count their pointers from the top.
        let mut found = [resource.as_str(), ""].into_iter().filter_map(|resource| {
            if decoded.is_empty() || decoded.starts_with('/') {
                Some(format!("{resource}{decoded}")).filter(|place| self.document.pointer(place).is_some())
            } else {
                self.resources[resource].anchors.get(decoded.as_ref()).cloned()
            }
        });
        found.next().map_or(Target::Missing, Target::Here)
    }

    /// The same for `$dynamicRef` and `$recursiveRef`.
    pub fn find_dynamic(&self, reference: &str, place: &str, scope: &DynamicScope) -> Target {
        let target = self.find(reference, place);
        let Target::Here(found) = &target else { return target };
        let name = reference.split_once('#').map_or("", |(_, name)| name);
        let is_dynamic = self.resources[self.resource_around(found)].dynamic_anchors.get(name) == Some(found);
        scope.get(name).filter(|_| is_dynamic).map_or(target, |outermost| Target::Here(outermost.clone()))
    }
}
