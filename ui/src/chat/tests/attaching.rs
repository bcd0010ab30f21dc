use sconce_session::{Attachment, Gathered, LeftOut};

use super::*;

fn file(name: &str, text: &str) -> Attachment {
    Attachment {
        name: name.into(),
        path: Some(format!("/{name}")),
        text: text.into(),
        is_fresh: true,
        ..Attachment::default()
    }
}

fn gathered(files: Vec<Attachment>) -> Gathered {
    Gathered { files, ..Gathered::default() }
}

fn folder() -> Gathered {
    let files = ["src/a.rs", "src/b.rs"].map(|name| Attachment { group: Some("src/".into()), ..file(name, "fn") });
    let left_out = vec![LeftOut { name: "src/.env".into(), reason: "hidden".into() }];
    Gathered { left_out, ..gathered(files.to_vec()) }
}

impl Harness {
    fn mentioned(&mut self, path: &str, found: Option<Gathered>) -> &mut Self {
        self.did(Effect::AttachMentions(vec![path.into()])).input(Input::Mentioned(vec![(path.into(), found.map(Ok))]))
    }

    fn ran_a_command(&self) -> bool {
        self.effects.iter().any(|effect| matches!(effect, Effect::RunCommand(_)))
    }
}

#[test]
fn a_folder_shows_what_it_took_and_left_and_that_it_cannot_fit() {
    let mut harness = Harness::new();
    harness.send("/attach src").send("Why?").input(Input::Attached(Ok(folder()))).counted(&[200, 9000]);
    harness.shows("Attached 2 files · 9,200 tokens").shows("src/b.rs (9,000), src/a.rs (200)");
    harness.shows("Left out, hidden: src/.env").shows("This does not fit").has_draft("Why?");
    assert!(harness.requests().is_empty());

    harness.key(KeyCode::Char('a'), KeyModifiers::ALT).press(KeyCode::Down).press(KeyCode::Enter);
    harness.shows("File src/b.rs:\n```\nfn\n```").press(KeyCode::Esc).write("d").press(KeyCode::Esc);
    assert_eq!(harness.press(KeyCode::Enter).last_request(), ["File src/a.rs:\n```\nfn\n```\n\nWhy?"]);
}

#[test]
fn a_picture_that_waited_for_a_model_is_measured_before_the_reply() {
    let picture = Some(AttachedPicture::new(Picture::new(*b"file"), "PNG".into(), 8, 6));
    let attachments = vec![Attachment { picture, ..file("a.png", "") }];
    let mut harness =
        Harness::start(Startup { opening: Opening::Model("tiny".into()), attachments, ..Startup::default() });
    let mut report = LoadReport::default();
    report.vision = sconce_protocol::Vision::Ready { bytes: 1 };
    harness.send("Hi").event(Event::Finished(Outcome::Loaded(Box::new(report))));
    let place = |is_it: fn(&Effect) -> bool| harness.effects.iter().position(is_it).unwrap();
    assert!(place(|it| matches!(it, Effect::MeasurePicture(..))) < place(|it| matches!(it, Effect::Request(_))));
}

#[test]
fn a_file_that_is_attached_twice_is_sent_once_as_it_was_read_last() {
    let mut harness = Harness::new();
    for text in ["old", "new"] {
        harness.send("/attach a").input(Input::Attached(Ok(gathered(vec![file("a", text)])))).counted(&[1]);
    }
    assert_eq!(harness.send("Hi").last_request(), ["File a:\n```\nnew\n```\n\nHi"]);
}

#[test]
fn a_typed_mention_is_sent_at_once_and_a_pasted_one_or_a_folder_is_shown_first() {
    let mut harness = Harness::new();
    harness.send("See @a.rs.").mentioned("a.rs", Some(gathered(vec![file("a.rs", "fn")]))).counted(&[1]);
    assert_eq!(harness.last_request(), ["File a.rs:\n```\nfn\n```\n\nSee @a.rs."]);

    let mut harness = Harness::new();
    harness.paste("See @key.txt").press(KeyCode::Enter);
    harness.mentioned("key.txt", Some(gathered(vec![file("key.txt", "secret")]))).counted(&[1]);
    harness.shows("Not sent yet").shows("[key.txt · 1 token]").ctrl('w').hides("[key.txt");
    harness.send("@src/").mentioned("src/", Some(folder())).counted(&[1, 1]).shows("[src/ · 2 files · 2 tokens]");
    assert!(harness.requests().is_empty());
    assert!(!harness.press(KeyCode::Enter).last_request()[0].contains("secret"));
}

#[test]
fn a_mistyped_path_stops_the_message_once_and_a_name_does_not() {
    let mut harness = Harness::new();
    harness.send("Ask @ann").mentioned("ann", None).finish(FinishReason::Stop);
    harness.send("See @mian.rs").mentioned("mian.rs", None).shows("names no file").has_draft("See @mian.rs");
    assert_eq!(harness.press(KeyCode::Enter).last_request(), ["Ask @ann", "", "See @mian.rs"]);
}

#[test]
fn tab_waits_for_the_files_of_what_is_typed_now() {
    let found = |typed: &str, path: &str| Input::FilesFound { typed: typed.into(), paths: vec![path.into()] };
    let mut harness = Harness::new();
    harness.write("@m").input(found("m", "map.rs")).write("n").press(KeyCode::Tab).has_draft("@mn");
    harness.input(found("m", "map.rs")).input(found("mn", "my notes.md")).has_draft("@\"my notes.md\" ");
    harness.did(Effect::AttachMentions(vec!["my notes.md".into()]));
}

#[test]
fn a_command_runs_only_if_its_sign_was_typed_at_the_start_in_this_chat() {
    let ways: [fn(&mut Harness) -> &mut Harness; 6] = [
        |harness| harness.paste("!rm x"),
        |harness| harness.paste("a!rm x").ctrl('a').press(KeyCode::Delete),
        |harness| harness.write("!!rm x"),
        |harness| harness.input(Input::Edited("!rm x".into())),
        |harness| harness.paste("!rm x").press(KeyCode::Enter).finish(FinishReason::Stop).press(KeyCode::Up),
        |harness| harness.paste("!rm x").press(KeyCode::Enter).finish(FinishReason::Stop).send("/edit"),
    ];
    for (index, way) in ways.into_iter().enumerate() {
        let mut harness = Harness::new();
        way(&mut harness).hides("runs in your shell").press(KeyCode::Enter);
        assert!(!harness.ran_a_command() && harness.last_request().last() == Some(&"!rm x"), "way {index}");
    }

    let mut harness = Harness::start(Startup { draft: "!rm x".into(), ..Startup::default() });
    assert!(!harness.press(KeyCode::Esc).press(KeyCode::Enter).ran_a_command());

    let mut harness = Harness::new();
    harness.send("Hi").send("!ls").send("rm x").press(KeyCode::Esc).finish(FinishReason::Cancelled);
    assert!(!harness.has_draft("!ls\nrm x").press(KeyCode::Enter).ran_a_command());

    Harness::new()
        .write("!")
        .paste("ls")
        .shows("runs in your shell")
        .press(KeyCode::Enter)
        .did(Effect::RunCommand("ls".into()));
}

#[test]
fn a_command_with_a_long_paste_is_shown_before_it_runs() {
    let mut harness = Harness::new();
    harness.write("!").paste(&"touch x\n".repeat(12)).shows("[pasted 12 lines]").press(KeyCode::Enter);
    assert!(!harness.shows("touch x").shows("Not run yet").ran_a_command());
    assert!(harness.press(KeyCode::Enter).ran_a_command());
}

#[test]
fn an_edit_that_deletes_a_mention_does_not_send_its_file() {
    let mut harness = Harness::new();
    harness.send("See @.env").mentioned(".env", Some(gathered(vec![file(".env", "KEY")]))).counted(&[1]);
    harness.text("Ok").finish(FinishReason::Stop).send("/edit").key(KeyCode::Char('u'), KeyModifiers::CONTROL);
    assert_eq!(harness.send("Never mind").last_request(), ["Never mind"]);
}

#[test]
fn an_edit_neither_doubles_nor_takes_what_was_attached_before_it() {
    let mut harness = Harness::new();
    let attach = |harness: &mut Harness, names: [&str; 2]| {
        let files = names.map(|name| file(name, "text")).to_vec();
        harness.send("/attach x").input(Input::Attached(Ok(gathered(files)))).counted(&[1, 1]);
    };
    let names = |harness: &Harness| harness.chat.attachments.iter().map(Attachment::label).collect::<Vec<_>>();
    attach(&mut harness, ["a", "b"]);
    attach(harness.exchange("Hi", "Ok"), ["b", "c"]);
    assert_eq!(names(harness.send("/edit")), ["b", "c", "a"]);
    assert_eq!(names(harness.press(KeyCode::Esc)), ["b", "c"]);
}
