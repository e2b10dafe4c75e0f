//! A server with no parser for a model's reasoning leaves it in the content, in tags, before the answer.

use fanfold_common::action::Llm;

const TAGS: [(&str, &str); 4] =
    [("<think>", "</think>"), ("<thinking>", "</thinking>"), ("<thought>", "</thought>"), ("[THINK]", "[/THINK]")];

/// What follows the reasoning, if there is any. Nothing if the reasoning never ends.
pub fn answer_in<'c>(content: &'c str, llm: &Llm) -> Option<&'c str> {
    let is_asked_about = |tag: &str| llm.prompt.contains(tag) || llm.system.iter().any(|system| system.contains(tag));
    for (opening, closing) in TAGS {
        let split = content.split_once(closing);
        if content.trim_start().starts_with(opening) {
            return match split {
                Some((_, answer)) if !answer.trim().is_empty() => Some(answer.trim_start()),
                // A prompt that has the tag may be asking for text that is in it.
                _ if is_asked_about(opening) => Some(content),
                _ => split.map(|_| ""),
            };
        }
        // Some chat templates put the opening tag in the prompt, so that only the closing one comes back.
        if let Some((before, answer)) = split.filter(|(before, _)| !before.contains(opening)) {
            let is_alone_on_its_line =
                (before.is_empty() || before.ends_with('\n')) && answer.starts_with(['\n', '\r']);
            if is_alone_on_its_line || !is_asked_about(closing) && !is_mention(before, answer) {
                return Some(answer.trim_start());
            }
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
        assert_eq!(answer_in("a</think>b", &asked("Repeat a</think>b")), Some("a</think>b"));
        assert_eq!(answer_in("<think>and so", &asked("Label it.")), None);
        assert_eq!(answer_in("<think>hm</think>\n", &asked("Label it.")), Some(""));
    }
}
