//! Reads a value into a Rust type, which tells where an integer, a list or an object was meant.

use serde::de::value::{MapAccessDeserializer, MapDeserializer, SeqDeserializer};
use serde::de::{Deserializer, IntoDeserializer, Visitor};
use serde_json::{Error, Map, Result, Value};

use super::{mend_integer, mend_list, mend_object};

/// Deserializes as the value does, but also takes `3.0` for an integer, `{}` for a list and `[]` for an object.
/// Serde hides the type within an untagged or internally tagged enum, so those are read strictly.
pub struct Lenient(pub Value);

impl IntoDeserializer<'_, Error> for Lenient {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

fn members<'de>(object: Map<String, Value>) -> MapDeserializer<'de, impl Iterator<Item = (String, Lenient)>, Error> {
    MapDeserializer::new(object.into_iter().map(|(name, member)| (name, Lenient(member))))
}

/// Defines methods that apply `$mend` to the value before they read it.
macro_rules! mend_first {
    ($mend:ident: $($method:ident)+) => {$(
        fn $method<V: Visitor<'de>>(mut self, visitor: V) -> Result<V::Value> {
            $mend(&mut self.0);
            self.deserialize_any(visitor)
        }
    )+};
}

impl<'de> Deserializer<'de> for Lenient {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        match self.0 {
            Value::Array(items) => SeqDeserializer::new(items.into_iter().map(Lenient)).deserialize_any(visitor),
            Value::Object(object) => members(object).deserialize_any(visitor),
            plain => plain.deserialize_any(visitor),
        }
    }

    mend_first!(mend_integer: deserialize_i8 deserialize_i16 deserialize_i32 deserialize_i64);
    mend_first!(mend_integer: deserialize_u8 deserialize_u16 deserialize_u32 deserialize_u64);
    mend_first!(mend_list: deserialize_seq);
    mend_first!(mend_object: deserialize_map);

    fn deserialize_struct<V: Visitor<'de>>(self, _: &str, _: &[&str], visitor: V) -> Result<V::Value> {
        self.deserialize_map(visitor)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        if self.0.is_null() { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _: &str, visitor: V) -> Result<V::Value> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        name: &'static str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value> {
        match self.0 {
            Value::Object(object) if object.len() == 1 => {
                visitor.visit_enum(MapAccessDeserializer::new(members(object)))
            }
            other => other.deserialize_enum(name, variants, visitor),
        }
    }

    serde::forward_to_deserialize_any! {
        bool i128 u128 f32 f64 char str string bytes byte_buf unit unit_struct tuple tuple_struct identifier ignored_any
    }
}
