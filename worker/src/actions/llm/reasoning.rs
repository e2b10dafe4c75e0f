//! A server with no parser for a model's reasoning leaves it in the content, in tags, before the answer.

use fanfold_common::action::Llm;

const TAGS: [(&str, &str); 4] =
    [("<think>", "</think>"), ("<thinking>", "</thinking>"), ("<thought>", "</thought>"), ("[THINK]", "[/THINK]")];

/// What follows the reasoning, if there is any. Nothing if the reasoning never ends.
pub fn answer_in<'c>(content: &'c str, llm: &Llm) -> Option<&'c str> {
    // A prompt that has a tag may be asking for text that holds it. With a schema, only the JSON is wanted.
    let is_asked_for = |tag: &str| {
        llm.schema.is_none() && (llm.prompt.contains(tag) || llm.system.iter().any(|system| system.contains(tag)))
    };
    for (opening, closing) in TAGS {
        if is_asked_for(opening) || is_asked_for(closing) {
            continue;
        }
        if content.trim_start().starts_with(opening) {
            let mut rest = content.trim_start();
            while rest.starts_with(opening) {
                rest = rest.split_once(closing)?.1.trim_start();
            }
            return Some(rest);
        }
        // Some chat templates put the opening tag in the prompt, so that only the closing one comes back.
        if let Some((before, answer)) = content.split_once(closing)
            && !before.contains(opening)
            && !is_mention(before, answer)
        {
            return Some(answer.trim_start());
        }
    }
    Some(content)
}

/// Whether a tag between these stands in quotes, or as a word of a sentence.
fn is_mention(before: &str, after: &str) -> bool {
    let is_quoted = ['`', '"', '\''].into_iter().any(|quote| before.ends_with(quote) && after.starts_with(quote));
    let follows_a_word = before.strip_suffix(' ').is_some_and(|before| before.ends_with(char::is_alphanumeric));
    is_quoted || follows_a_word && after.starts_with([' ', '.', ','])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn asked(prompt: &str) -> Llm {
        Llm { provider: "p".into(), system: None, prompt: prompt.into(), schema: None, max_tokens: 1, params: None }
    }

    #[test]
    fn reasoning_is_taken_off_and_talk_of_its_tags_is_kept() {
        for content in
            ["<think>\nhm\n</think>\n\nspam", "hm\n</think>\n\nspam", "hm.</think>spam", " [THINK]a[/THINK]spam"]
        {
            assert_eq!(answer_in(content, &asked("Label it.")), Some("spam"), "{content}");
        }
        for content in ["Wrap it in <think> and </think>\ntags", "It ends at `</think>`.", "The tag </think> ends it"] {
            assert_eq!(answer_in(content, &asked("Explain.")), Some(content));
        }
        for (prompt, content) in [
            ("Repeat a</think>b", "a</think>b"),
            ("Translate: eins\n</think>\nzwei", "one\n</think>\ntwo"),
            ("List ideas in <thought> tags.", "<thought>a</thought>\n<thought>b</thought>"),
        ] {
            assert_eq!(answer_in(content, &asked(prompt)), Some(content));
        }
        assert_eq!(answer_in("<think>a</think><think>b</think>spam", &asked("Label it.")), Some("spam"));
        assert_eq!(answer_in("<think>and so", &asked("Label it.")), None);
        assert_eq!(answer_in("<think>hm</think>\n", &asked("Label it.")), Some(""));
    }
}
