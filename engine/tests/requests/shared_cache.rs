//! Several callers' conversations on one engine.

use sconce_engine::protocol::{Code, LoadOptions, Message, Outcome, Request};

use crate::scripted::TEMPLATE;
use crate::support::{Files, Run, Session, assistant, at_most, user, with};

fn shared(session: &mut Session, messages: &[Message]) -> Run {
    let mut options = at_most(4);
    options.shared_cache = true;
    session.reply(messages, options)
}

#[test]
fn conversations_that_take_turns_get_the_replies_that_they_get_alone() {
    for case in ["qwen3", "qwen3_5", "gemma4-shared-kv", "lfm2", "granitemoehybrid"] {
        let files = Files::case(case);
        files.write("chat_template.jinja", TEMPLATE);
        let mut session = files.load();
        let mut talks = ["The first one, at length.", "A second conversation.", "The user's own talk."]
            .map(|text| (vec![user(text)], 0));
        for _ in 0..3 {
            for (number, (messages, last_prompt)) in talks.iter_mut().enumerate() {
                let run = if number < 2 { shared(&mut session, messages) } else { session.reply(messages, at_most(4)) };
                assert_eq!(run.answer(), files.load().reply(messages, at_most(4)).answer(), "{case}");
                // A model that cannot rewind goes back to the snapshot just before the prompt's end.
                assert!(run.usage().cached_tokens + 8 >= *last_prompt, "{case}: {:?}", run.usage());
                *last_prompt = run.usage().prompt_tokens;
                messages.extend([assistant("", "So."), user("And?")]);
            }
        }
    }
}

#[test]
fn a_cache_without_room_is_dropped_with_a_note_and_a_callers_cache_is_never_saved() {
    let files = Files::case("qwen3");
    let needed = files.check_with_context(200).report().memory.total_bytes();
    let mut session =
        files.load_with(with(|it: &mut LoadOptions| (it.context, it.memory_free) = (Some(200), Some(needed + 2))));
    session.reply(&[user("Mine")], at_most(4));
    let run = shared(&mut session, &[user("Mine")]);
    assert!(run.only(Code::CacheNotSaved).message.contains("It will be read again"));
    assert_eq!(run.usage().cached_tokens, 0);
    let saved = session.run(Request::SaveCache { path: files.folder.path().join("cache"), limit_bytes: None });
    assert_eq!(saved.outcome, Outcome::CacheSaved { tokens: 0, bytes: 0 });
}
