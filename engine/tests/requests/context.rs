//! Fitting conversations into the context. With the scripted tokenizer, a message takes a token for each byte and for
//! each of its two markers.

use sconce_engine::protocol::{Code, FinishReason, Message, Outcome, ReplyOptions};

use crate::scripted::{TEMPLATE, saying};
use crate::support::{assistant, at_most, system, user};

/// A system prompt of 10 tokens, exchanges of 32, and a last message that takes 18 with the start of the reply.
fn conversation(exchanges: usize) -> Vec<Message> {
    let exchange = |number| [user(&format!("Q {number:03}")), assistant("", "Answered")];
    [system("S")].into_iter().chain((1..=exchanges).flat_map(exchange)).chain([user("")]).collect()
}

#[test]
fn only_whole_old_exchanges_go_and_they_are_named() {
    let mut session = saying(TEMPLATE, &[":~a"]).load_with_context(256);
    let run = session.reply(&conversation(7), at_most(4));
    assert_eq!((run.codes(), run.usage().prompt_tokens), (vec![], 252));

    let run = session.reply(&conversation(40), at_most(4));
    assert_eq!((&*run.answer(), run.usage().prompt_tokens), ("a", 252));
    assert!(run.only(Code::ContextTrimmed).message.contains(r#"turns 1 to 33 ("Q 001" to "Q 033")"#), "{run:?}");

    let run = session.reply(&conversation(900), at_most(4));
    assert!(run.only(Code::ContextTrimmed).message.contains("turns 1 to 893 "));

    let run = session.reply(&conversation(7), at_most(5));
    assert!(run.only(Code::ContextTrimmed).message.contains(r#"turn 1 ("Q 001")"#));
}

#[test]
fn a_pinned_exchange_stays_in_the_place_of_a_later_one() {
    let mut session = saying(TEMPLATE, &[":~a"]).load_with_context(256);
    let mut options = at_most(4);
    assert_eq!(session.reply(&conversation(40), options.clone()).usage().first_seen, Some(1 + 2 * 33));
    options.pinned = vec![3];
    let run = session.reply(&conversation(40), options.clone());
    assert_eq!((run.usage().prompt_tokens, run.usage().first_seen), (252, Some(1 + 2 * 34)));
    options.pinned = (1..17).collect();
    assert!(session.reply(&conversation(40), options).refused(Code::ContextExceeded).hint.contains("unpin"));
}

#[test]
fn a_reply_that_must_keep_all_is_not_begun_if_an_exchange_would_go() {
    let mut session = saying(TEMPLATE, &[":~a"]).load_with_context(256);
    let mut options = at_most(4);
    options.keep_all = true;
    assert_eq!(session.reply(&conversation(7), options.clone()).answer(), "a");
    let run = session.reply(&conversation(8), options);
    assert_eq!((run.codes(), &run.outcome), (vec![], &Outcome::Overflowed));
}

#[test]
fn a_message_too_long_by_itself_is_refused_with_the_numbers() {
    let mut session = saying(TEMPLATE, &[":~a"]).load_with_context(256);
    let mut reply = |length| session.reply(&[conversation(2), vec![user(&"x".repeat(length))]].concat(), at_most(4));
    assert_eq!(reply(227).answer(), "a");
    assert!(reply(228).refused(Code::ContextExceeded).message.contains("need 256 tokens. The context holds 256"));
    assert!(reply(5 << 20).refused(Code::ContextExceeded).message.contains("need at least"));
}

#[test]
fn a_reply_that_fills_the_context_ends_with_length() {
    let run = saying(TEMPLATE, &[":~a~a"]).load_with_context(64).reply(&[user("Hi")], ReplyOptions::default());
    let (reason, usage) = run.ending();
    assert_eq!((reason, usage.prompt_tokens, usage.completion_tokens), (FinishReason::Length, 20, 44));
}

#[test]
fn a_long_conversation_keeps_its_cut_for_many_turns() {
    let mut session = saying(TEMPLATE, &[":~a"]).load_with_context(2048);
    let exchange = |number| [user(&format!("{number:<100}")), assistant("", "a")];
    let mut read_again = 0;
    for turns in 20..40 {
        let mut messages: Vec<_> = (0..turns).flat_map(exchange).collect();
        messages.pop();
        let run = session.reply(&messages, at_most(4));
        run.only(Code::ContextTrimmed);
        assert!(run.usage().prompt_tokens > 1024, "{run:?}");
        read_again += usize::from(run.usage().cached_tokens < 100);
    }
    assert!(read_again <= 6, "the window was read {read_again} times in 20 turns");
}
