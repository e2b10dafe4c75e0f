//! The form of a schema that OpenAI's strict mode accepts. It answers 400 to any other.

use serde_json::{Map, Value, json};

const KEYWORDS: [&str; 21] = [
    "type",
    "enum",
    "const",
    "title",
    "description",
    "properties",
    "required",
    "additionalProperties",
    "items",
    "anyOf",
    "$defs",
    "$ref",
    "pattern",
    "format",
    "minimum",
    "maximum",
    "exclusiveMinimum",
    "exclusiveMaximum",
    "multipleOf",
    "minItems",
    "maxItems",
];
const FORMATS: [&str; 9] = ["date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"];

const MOST_PROPERTIES: usize = 5000;
const MOST_LEVELS: usize = 10;
const MOST_ENUM_VALUES: usize = 1000;
/// Of all names of properties and definitions, enum values and constants together.
const MOST_CHARACTERS: usize = 120_000;
const LARGE_ENUM_VALUES: usize = 250;
const MOST_LARGE_ENUM_CHARACTERS: usize = 15_000;
/// Following references can double the work at each level, so these end it.
const MOST_VISITS: usize = 100_000;
const MOST_OPEN_REFERENCES: usize = 32;

/// Nothing if the schema has no strict form that means the same, as when a property is optional.
pub fn strict_form(schema: &Value) -> Option<Value> {
    let mut strict = schema.clone();
    strict.as_object_mut()?.shift_remove("$schema");
    Tightener { root: schema, inlining: Vec::new(), size: Size::default(), visits: 0 }.tighten(&mut strict)?;
    check_levels(&strict, &strict, 0, &mut Vec::new(), &mut 0)?;
    Some(strict)
}

#[derive(Default)]
struct Size {
    properties: usize,
    enum_values: usize,
    characters: usize,
}

struct Tightener<'s> {
    root: &'s Value,
    /// The references that are being replaced with their targets, outermost first.
    inlining: Vec<String>,
    size: Size,
    visits: usize,
}

impl Tightener<'_> {
    fn tighten(&mut self, schema: &mut Value) -> Option<()> {
        self.visits += 1;
        let fields = schema.as_object_mut().filter(|_| self.visits <= MOST_VISITS)?;
        // Pydantic 1 describes a reference by putting it in an `allOf` of its own.
        if let Some([Value::Object(only)]) = fields.get("allOf").and_then(Value::as_array).map(Vec::as_slice)
            && let Some(reference) = only.get("$ref").filter(|_| only.len() == 1).cloned()
        {
            fields.shift_remove("allOf");
            fields.insert("$ref".into(), reference);
        }
        if fields.contains_key("$ref") && fields.len() > 1 {
            return self.inline(schema);
        }
        close(fields)?;
        self.size.add(fields)?;
        fields.iter_mut().try_for_each(|(key, inner)| match (key.as_str(), inner) {
            ("properties" | "$defs", Value::Object(named)) => named.values_mut().try_for_each(|one| self.tighten(one)),
            ("anyOf", Value::Array(choices)) => choices.iter_mut().try_for_each(|choice| self.tighten(choice)),
            ("items", items) => self.tighten(items),
            _ => Some(()),
        })
    }

    /// Strict mode refuses a `$ref` that has siblings.
    fn inline(&mut self, schema: &mut Value) -> Option<()> {
        let fields = schema.as_object_mut()?;
        let reference = fields.shift_remove("$ref")?.as_str()?.to_owned();
        if reference == "#" || self.inlining.contains(&reference) || self.inlining.len() == MOST_OPEN_REFERENCES {
            // A recursive definition cannot be written out, but it can be a choice of one.
            fields.insert("anyOf".into(), json!([{ "$ref": reference }]));
            return self.tighten(schema);
        }
        for (key, value) in target(self.root, &reference)?.as_object()? {
            fields.entry(key).or_insert_with(|| value.clone());
        }
        self.inlining.push(reference);
        self.tighten(schema)?;
        self.inlining.pop().map(drop)
    }
}

fn target<'s>(root: &'s Value, reference: &str) -> Option<&'s Value> {
    root.pointer(reference.strip_prefix('#')?)
}

/// Adds what strict mode wants said of one level, and fails if that level allows what it cannot.
fn close(fields: &mut Map<String, Value>) -> Option<()> {
    if fields.get("enum").and_then(Value::as_array).is_some_and(|choices| choices.iter().all(Value::is_string)) {
        fields.entry("type").or_insert("string".into());
    }
    let may_be = |kind: &str| {
        let kinds = fields.get("type");
        kinds.is_some_and(|kinds| kinds == kind || kinds.as_array().is_some_and(|kinds| kinds.contains(&kind.into())))
    };
    let is_supported = fields.keys().all(|key| KEYWORDS.contains(&key.as_str()))
        && fields.get("format").is_none_or(|format| FORMATS.iter().any(|known| format == known))
        && ["type", "anyOf", "$ref"].iter().any(|key| fields.contains_key(*key))
        && (!may_be("array") || fields.contains_key("items"));
    if !is_supported || !may_be("object") {
        return is_supported.then_some(());
    }
    let required = fields.get("required").and_then(Value::as_array).map_or(&[][..], Vec::as_slice);
    let required = rustc_hash::FxHashSet::from_iter(required.iter().filter_map(Value::as_str));
    let requires_all = fields.get("properties")?.as_object()?.keys().all(|name| required.contains(name.as_str()));
    (requires_all && *fields.entry("additionalProperties").or_insert(false.into()) == false).then_some(())
}

impl Size {
    /// Fails once the schema is past a limit.
    fn add(&mut self, fields: &Map<String, Value>) -> Option<()> {
        let names = |key| fields.get(key).and_then(Value::as_object).into_iter().flat_map(Map::keys);
        let length = |value: &Value| value.as_str().map_or(0, |text| text.chars().count());
        let choices = fields.get("enum").and_then(Value::as_array).map_or(&[][..], Vec::as_slice);
        let choice_characters: usize = choices.iter().map(length).sum();
        self.properties += names("properties").count();
        self.enum_values += choices.len();
        self.characters += names("properties").chain(names("$defs")).map(|name| name.chars().count()).sum::<usize>();
        self.characters += choice_characters + fields.get("const").map_or(0, length);
        let fits = self.properties <= MOST_PROPERTIES
            && self.enum_values <= MOST_ENUM_VALUES
            && self.characters <= MOST_CHARACTERS
            && (choices.len() <= LARGE_ENUM_VALUES || choice_characters <= MOST_LARGE_ENUM_CHARACTERS);
        fits.then_some(())
    }
}

/// Fails if objects and lists nest too deeply, through references too. Recursion is allowed, and counts once.
fn check_levels<'s>(
    root: &'s Value,
    schema: &'s Value,
    levels: usize,
    followed: &mut Vec<&'s str>,
    visits: &mut usize,
) -> Option<()> {
    *visits += 1;
    let levels = levels + usize::from(schema["properties"].is_object() || schema["items"].is_object());
    if levels > MOST_LEVELS || *visits > MOST_VISITS || followed.len() > MOST_OPEN_REFERENCES {
        return None;
    }
    if let Some(reference) = schema["$ref"].as_str().filter(|it| *it != "#" && !followed.contains(it)) {
        followed.push(reference);
        check_levels(root, target(root, reference)?, levels, followed, visits)?;
        followed.pop();
    }
    let properties = schema["properties"].as_object().into_iter().flat_map(Map::values);
    let mut inner = properties.chain(schema.get("items")).chain(schema["anyOf"].as_array().into_iter().flatten());
    inner.try_for_each(|inner| check_levels(root, inner, levels, followed, visits))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn object(field: Value) -> Value {
        json!({"type": "object", "properties": {"a": field}, "required": ["a"]})
    }

    #[test]
    fn a_reference_with_siblings_is_written_out() {
        let described = json!({"$ref": "#/$defs/Mood", "description": "How"});
        for field in [described, json!({"allOf": [{"$ref": "#/$defs/Mood"}], "description": "How"})] {
            let mut schema = object(field);
            schema["$defs"] = json!({"Mood": {"enum": ["good"], "description": "Any"}});
            let inlined = json!({"description": "How", "enum": ["good"], "type": "string"});
            assert_eq!(strict_form(&schema).unwrap()["properties"]["a"], inlined);
        }
    }

    #[test]
    fn a_recursive_reference_with_siblings_becomes_a_choice_of_one() {
        let link = json!({"$ref": "#/$defs/Node", "title": "Next"});
        let mut schema = object(link.clone());
        schema["$defs"] = json!({"Node": object(link)});
        let inner = &strict_form(&schema).unwrap()["properties"]["a"]["properties"]["a"];
        assert_eq!(*inner, json!({"title": "Next", "anyOf": [{"$ref": "#/$defs/Node"}]}));
    }

    #[test]
    fn each_limit_is_reached_and_not_passed() {
        let nested = |levels| (0..levels).fold(json!({"type": "string"}), |inner, _| object(inner));
        let choices = |count, width| object(json!({"enum": Vec::from_iter((0..count).map(|n| format!("{n:width$}")))}));
        let wide = |count| {
            let names = Vec::from_iter((0..count).map(|n| format!("p{n}")));
            let properties = Map::from_iter(names.iter().map(|name| (name.clone(), json!({"type": "null"}))));
            json!({"type": "object", "properties": properties, "required": names})
        };
        let constant = |length| object(json!({"type": "string", "const": "x".repeat(length)}));
        let formatted = |format| object(json!({"type": "string", "format": format}));
        let referring = |levels| {
            let mut schema = object(json!({"$ref": "#/$defs/Deep"}));
            schema["$defs"] = json!({"Deep": nested(levels)});
            schema
        };
        for (at, (within, past)) in [
            (nested(10), nested(11)),
            (referring(9), referring(10)),
            (choices(1000, 4), choices(1001, 4)),
            (choices(250, 61), choices(251, 61)),
            (wide(5000), wide(5001)),
            (constant(119_999), constant(120_000)),
            (formatted("date"), formatted("uri")),
        ]
        .iter()
        .enumerate()
        {
            assert!(strict_form(within).is_some() && strict_form(past).is_none(), "case {at}");
        }
    }
}
