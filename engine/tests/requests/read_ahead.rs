//! Reading a prompt while it is being written. The cases' tokenizer has a token for each byte.

use std::path::Path;

use sconce_engine::protocol::{
    Code, Event, Kernels, LoadOptions, Message, Outcome, ReplyOptions, Request, Unread, UnsentMessage,
};

use crate::support::{Files, Run, Session, assistant, at_most, payloads, system, user, with};

/// A plain KV cache, a sliding window, and recurrent state.
const CASES: [&str; 3] = ["llama", "gemma4-shared-kv", "qwen3_5"];
/// The tokens of `<|im_end|>\n<|im_start|>assistant\n`, which follow the last message.
const SUFFIX: usize = 13;

/// A text that is long enough for sliding-window layers to release what came before it.
fn long(text: &str) -> String {
    text.repeat(300 / text.len())
}

fn unsent(history: &[Message], attached: &str, typed: &str) -> UnsentMessage {
    with(|it: &mut UnsentMessage| {
        it.messages = [history, &[user(&format!("{attached}{typed}"))]].concat();
        (it.options, it.typed_bytes) = (at_most(6), typed.len());
    })
}

fn read_ahead(session: &mut Session, unsent: &UnsentMessage) -> usize {
    let run = session.run(Request::ReadAhead(unsent.clone()));
    assert_eq!(run.codes(), []);
    let Outcome::ReadAhead { tokens } = run.outcome else { panic!("{run:?}") };
    tokens
}

fn send(session: &mut Session, unsent: &UnsentMessage) -> Run {
    let mut options = unsent.options.clone();
    options.token_probabilities = true;
    session.reply(&unsent.messages, options)
}

fn left_to_read(run: &Run) -> usize {
    run.usage().prompt_tokens - run.usage().cached_tokens
}

fn unread(run: &Run) -> Vec<Unread> {
    payloads!(run, Event::Unread).copied().collect()
}

#[track_caller]
fn assert_same_reply(found: &Run, expected: &Run) {
    assert_eq!((found.codes(), found.usage().prompt_tokens), (expected.codes(), expected.usage().prompt_tokens));
    assert_eq!(found.usage().completion_tokens, expected.usage().completion_tokens);
    for (found, expected) in payloads!(found, Event::Token).zip(payloads!(expected, Event::Token)) {
        assert_eq!(found.chosen.text, expected.chosen.text);
        assert_eq!(found.chosen.probability, expected.chosen.probability);
    }
}

#[test]
fn enter_leaves_only_the_last_words_to_read_and_a_second_request_reads_nothing() {
    for case in CASES.into_iter().chain(["llada2_moe"]) {
        let files = Files::case(case);
        let (mut session, message) = (files.load(), unsent(&[system("Be brief.")], &long("A file. "), "What is it?"));
        let read = read_ahead(&mut session, &message);
        assert_eq!(read_ahead(&mut session, &message), 0, "{case}");
        let run = send(&mut session, &message);
        assert_eq!(run.usage().cached_tokens, read, "{case}");
        assert!(left_to_read(&run) <= if case == "llada2_moe" { SUFFIX + 2 + 32 } else { SUFFIX + 16 }, "{case}");
        assert_same_reply(&run, &send(&mut files.load(), &message));
    }
}

#[test]
fn any_typing_deleting_and_stopping_gives_the_reply_of_a_cold_run() {
    for (seed, case) in (0..).zip(CASES) {
        let (files, mut random) = (Files::case(case), fastrand::Rng::with_seed(seed));
        let (mut session, mut history) = (files.load_with_context(500), vec![system("S")]);
        for _ in 0..6 {
            let (attached, mut typed) = ("A file. ".repeat(random.usize(..20)), "Why".to_owned());
            for _ in 0..5 {
                typed.truncate(random.usize(1..=3 * typed.len()));
                typed += &" so?".repeat(random.usize(..8));
                let (request, mut events_left) = (unsent(&history, &attached, &typed), random.usize(..4));
                session.steer(Request::ReadAhead(request), |_, control| match events_left.checked_sub(1) {
                    Some(left) => events_left = left,
                    None => control.cancel(),
                });
            }
            typed.truncate(random.usize(1..=2 * typed.len()));
            let message = unsent(&history, &attached, &typed);
            assert_same_reply(&send(&mut session, &message), &send(&mut files.load_with_context(500), &message));
            history = [message.messages, vec![assistant("", "So.")]].concat();
        }
    }
}

#[test]
fn a_stop_keeps_the_finished_steps_and_the_counts_are_those_of_the_reply() {
    for case in CASES {
        let (mut session, message) = (Files::case(case).load(), unsent(&[], &long("A file. "), ""));
        let run = session.steer(Request::ReadAhead(message.clone()), |event, control| {
            if matches!(event, Event::Unread(Unread { time: Some(_), .. })) {
                control.cancel();
            }
        });
        let [before, after] = unread(&run)[..] else { panic!("{case}: {run:?}") };
        assert_eq!((run.outcome, before.time), (Outcome::Cancelled, None));
        let run = send(&mut session, &message);
        assert_eq!((run.usage().prompt_tokens, left_to_read(&run)), (before.tokens, after.tokens), "{case}");
        assert!(after.tokens < before.tokens);
    }
}

/// Counts the unread tokens of `message`, and checks that its reply then reads just so many.
#[track_caller]
fn count_and_send(session: &mut Session, mut message: UnsentMessage) -> Run {
    message.only_count = true;
    let counted = session.run(Request::ReadAhead(message.clone()));
    let [Unread { tokens, time: Some(_) }] = unread(&counted)[..] else { panic!("{counted:?}") };
    let run = send(session, &message);
    assert_eq!(left_to_read(&run), tokens);
    run
}

#[test]
fn counting_reads_nothing_and_allows_for_how_far_the_model_can_rewind() {
    for case in CASES {
        let (mut session, file) = (Files::case(case).load(), long("A file. "));
        session.ask("Tell me about lighthouses.");
        let first = unsent(&[], &file, &long("Why? "));
        let history = [first.messages[0].clone(), assistant("", "So.")];
        for message in [first.clone(), first, unsent(&history, "", "More")] {
            count_and_send(&mut session, message);
        }
        let edit = count_and_send(&mut session, unsent(&[], &file, "How?"));
        assert_eq!(edit.usage().cached_tokens > 0, case == "llama", "{case}");
    }
}

#[test]
fn a_request_that_spares_the_cache_discards_unsent_text_but_no_long_history() {
    let sparing = |mut message: UnsentMessage| {
        message.spare_cache = true;
        message
    };
    let history = [system("One"), user(&long("Lighthouses? ")), assistant("", "Tall.")];
    let changed = [&[system("Two")], &history[1..]].concat();
    for case in CASES {
        let mut session = Files::case(case).load();
        session.reply(&history[..2], at_most(2));
        for message in [unsent(&changed, "", ""), unsent(&history[..1], "", "Edited")] {
            assert_eq!(session.run(Request::ReadAhead(sparing(message))).outcome, Outcome::CacheSpared, "{case}");
        }
        assert!(left_to_read(&session.reply(&history[..2], at_most(2))) <= 8, "{case}");
        for draft in ["y", "z"] {
            assert!(read_ahead(&mut session, &sparing(unsent(&history, "", &long(draft)))) > 256, "{case}");
        }
        assert!(read_ahead(&mut session, &unsent(&changed, "", "")) > 256, "{case}");
    }
}

#[test]
fn rewriting_the_question_does_not_cost_the_attachment_or_an_older_snapshot() {
    for case in CASES {
        let (mut session, mut turns) = (Files::case(case).load(), Vec::new());
        let mut history = Vec::new();
        for attached in ["One. ", "Two. ", "Six. "].map(|text| text.repeat(30)) {
            read_ahead(&mut session, &unsent(&history, "", ""));
            read_ahead(&mut session, &unsent(&history, &attached, &long("How? ")));
            let message = unsent(&history, &attached, "Why is that so, and since when has it been?");
            assert!(read_ahead(&mut session, &message) < 50, "{case}");
            turns.push((history, send(&mut session, &message).usage().prompt_tokens));
            history = [message.messages, vec![assistant("", "So.")]].concat();
        }
        // The second message is edited, which needs the snapshot of the first prompt.
        let edit = send(&mut session, &unsent(&turns[1].0, "", "Edited"));
        assert!(edit.usage().cached_tokens + 8 >= turns[0].1, "{case}: {:?}", edit.usage());
    }
}

#[test]
fn a_history_that_was_read_ahead_serves_a_retry_too() {
    let history = [user(&long("Lighthouses? ")), assistant("", &long("Tall. "))];
    for case in CASES {
        let mut session = Files::case(case).load();
        assert!(read_ahead(&mut session, &unsent(&history, "", "")) > 550);
        assert!(left_to_read(&session.reply(&history[..1], at_most(2))) <= 8, "{case}");
    }
}

#[test]
fn a_blank_message_takes_nothing_from_a_retry_or_an_unfinished_reply() {
    // The next message would push the first exchange out of the context.
    let mut session = Files::case("llama").load_with_context(400);
    let history = [user(&"a".repeat(170)), assistant("", "b"), user(&"c".repeat(170)), assistant("", &"d".repeat(30))];
    assert_eq!(session.reply(&history[..3], at_most(6)).codes(), []);
    assert_eq!(read_ahead(&mut session, &unsent(&history, "", "")), 0);
    assert_eq!(left_to_read(&session.reply(&history[..3], at_most(6))), 1);
    let message = unsent(&history, "", "More");
    assert!(read_ahead(&mut session, &message) > 200);
    let run = send(&mut session, &message);
    assert_eq!((run.codes(), left_to_read(&run)), (vec![Code::ContextTrimmed], SUFFIX + 2));

    for case in CASES {
        let (mut session, mut continued) = (Files::case(case).load(), UnsentMessage::default());
        (continued.messages, continued.options) = (vec![user("Why?"), assistant(&long("Hmm. "), "")], at_most(2));
        continued.options.continue_last = true;
        assert!(read_ahead(&mut session, &continued) > 300);
        assert_eq!(left_to_read(&send(&mut session, &continued)), 8, "{case}");
    }
}

#[test]
fn a_repeatable_reply_ignores_what_kernels_that_round_by_the_step_have_read_ahead() {
    let reference = with(|options: &mut LoadOptions| options.kernels = Kernels::Reference);
    let (mut session, greedy) = (Files::case("llama").load_with(reference), unsent(&[], &long("A file. "), ""));
    let mut random = greedy.clone();
    random.options = with(|options: &mut ReplyOptions| options.sampling.temperature = Some(1.0));
    assert_eq!(read_ahead(&mut session, &greedy), 0);
    let read = read_ahead(&mut session, &random);
    assert!(read > 290);
    let run = count_and_send(&mut session, greedy);
    assert_eq!((run.usage().cached_tokens, run.usage().discarded_tokens), (0, read));
}

fn saved(session: &mut Session, path: &Path) -> (usize, Vec<u8>) {
    let run = session.run(Request::SaveCache { path: path.to_owned(), limit_bytes: None });
    let Outcome::CacheSaved { tokens, .. } = run.outcome else { panic!("{run:?}") };
    (tokens, std::fs::read(path).unwrap())
}

#[test]
fn a_saved_cache_holds_a_message_only_once_it_is_sent() {
    for case in CASES {
        let files = Files::case(case);
        // The file's header lists the cached tokens.
        let z = *files.prompt(&[user("z")], at_most(1)).prompt().1.iter().nth_back(SUFFIX).unwrap();
        let draft = format!("{z},{z},{z}");
        let holds_draft = |file: &[u8]| file.windows(draft.len()).any(|bytes| bytes == draft.as_bytes());
        let (mut session, path) = (files.load(), files.folder.path().join("chat.cache"));
        let history = [user(&long("Lighthouses? ")), assistant("", "Tall.")];
        let asked = session.reply(&history[..1], at_most(2)).usage().prompt_tokens;
        let message = unsent(&history, "", &long("z"));
        read_ahead(&mut session, &message);
        session.reply(&[user(&"long".repeat(10_000))], at_most(2)).refused(Code::ContextExceeded);
        let (tokens, file) = saved(&mut session, &path);
        assert!(tokens + 8 >= asked && !holds_draft(&file), "{case}");

        read_ahead(&mut session, &message);
        send(&mut session, &message);
        assert!(holds_draft(&saved(&mut session, &path).1), "{case}");
    }
}

#[test]
fn no_byte_of_a_saved_cache_depends_on_an_unsent_draft() {
    for case in CASES.into_iter().chain(["deepseek_v32"]) {
        let files = Files::case(case);
        let [first, second] = ["y", "z"].map(|draft| {
            let (mut session, history) = (files.load(), [user("Why?"), assistant("", "So.")]);
            session.reply(&history[..1], at_most(2));
            read_ahead(&mut session, &unsent(&history, "", &long(draft)));
            saved(&mut session, &files.folder.path().join("chat.cache"))
        });
        assert!(first == second, "{case}");
    }
}

#[test]
fn what_a_reply_would_refuse_is_refused() {
    let mut session = Files::case("llama").load_with_context(100);
    session.run(Request::ReadAhead(unsent(&[], &long("A file. "), ""))).refused(Code::ContextExceeded);
    session.run(Request::ReadAhead(UnsentMessage::default())).refused(Code::InputInvalid);
}
