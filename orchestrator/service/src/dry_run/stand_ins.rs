//! Stand-ins for the results that only a real run can give.

use std::cmp::Reverse;

use fanfold_language::Program;
use serde_json::json;

pub const LIST_LENGTH: usize = 3;

/// By step, a stand-in that has the fields which templates take from its result.
pub fn shapes(program: &Program) -> serde_json::Value {
    let mut shapes = json!({});
    let mut reads = Vec::from_iter(&program.reads);
    // The longest come first, so that a field which is also read whole stays an object.
    reads.sort_by_key(|path| Reverse((path.len(), *path)));
    for path in reads {
        let field = path.iter().fold(&mut shapes, |holder, name| &mut holder[name]);
        if field.is_null() {
            *field = json!(format!("<{}>", path.join(".")));
        }
    }
    shapes
}

/// Something of the shape that a schema describes.
pub fn example(schema: &serde_json::Value, name: &str) -> serde_json::Value {
    match (schema["enum"].get(0), schema["type"].as_str().or(schema["type"][0].as_str())) {
        (Some(choice), _) => choice.clone(),
        (_, Some("object")) => {
            let properties = schema["properties"].as_object().into_iter().flatten();
            serde_json::Value::Object(
                properties.map(|(key, inner)| (key.clone(), example(inner, &format!("{name}.{key}")))).collect(),
            )
        }
        (_, Some("array")) => {
            (0..LIST_LENGTH).map(|index| example(&schema["items"], &format!("{name}[{index}]"))).collect()
        }
        (_, Some("integer" | "number")) => json!(1),
        (_, Some("boolean")) => json!(true),
        _ => json!(format!("<{name}>")),
    }
}
