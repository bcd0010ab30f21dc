//! What a conversation with pictures is refused for, and what it is told.

use super::*;

#[test]
fn a_model_that_cannot_see_says_why_and_still_answers_text() {
    let without_projector = seeing("gguf-qwen3_5");
    fs::remove_file(without_projector.path.with_file_name("mmproj-model.gguf")).unwrap();
    let misconfigured = seeing("idefics3");
    misconfigured.set("preprocessor_config.json", "image_std", json!([0.5, 0, 0.5]));
    for (files, words) in
        [(Files::case("llama"), "no vision tower"), (without_projector, "mmproj"), (misconfigured, "image_std")]
    {
        let check = files.check();
        match &check.report().vision {
            Vision::None => assert_eq!((words, check.codes()), ("no vision tower", vec![])),
            Vision::NeedsProjector => assert_eq!((words, check.codes()), ("mmproj", vec![])),
            Vision::Unusable { reason } => {
                assert!(reason.contains(words) && check.only(Code::VisionIgnored).message.contains(reason));
            }
            other => panic!("{other:?}"),
        }
        let mut session = files.load();
        let pictures = vec![Picture::new(patterned(8, 8, 0))];
        for run in [
            reply(&mut session, &[about(0, "Hi")]),
            files.prompt(&[about(0, "Hi")], at_most(1)),
            session.run(Request::MeasurePictures { pictures, detail: PictureDetail::Normal }),
        ] {
            assert!(run.refused(Code::VisionUnavailable).message.contains(words), "{run:?}");
        }
        choices(&reply(&mut session, &[user("Hi")]));
    }
}

#[test]
fn another_models_projector_is_refused_by_name() {
    let (files, other) = (seeing("gguf-qwen3_5"), seeing("gguf-gemma3"));
    let projector = other.path.with_file_name("mmproj-model.gguf");
    let options = with(|options: &mut LoadOptions| options.projector = Some(projector.clone()));
    let run = Session::default().run(Request::Check { path: files.path.clone(), options });
    assert!(run.refused(Code::ProjectorMismatch).message.contains("mmproj-model.gguf"), "{run:?}");

    let optional =
        with(|it: &mut LoadOptions| (it.projector, it.projector_is_optional) = (Some(projector.clone()), true));
    reply(&mut files.load_with(optional), &[about(0, "Hi")]).refused(Code::VisionUnavailable);

    let mut named = at_most(1);
    named.projector = Some(projector.clone());
    assert!(files.prompt(&[about(0, "Hi")], named).refused(Code::VisionUnavailable).message.contains("gemma3"));

    fs::copy(&projector, files.path.with_file_name("mmproj-model.gguf")).unwrap();
    let run = reply(&mut files.load(), &[about(0, "Hi")]);
    assert!(run.refused(Code::VisionUnavailable).message.contains("mmproj-model.gguf"), "{run:?}");
}

#[test]
fn a_bad_picture_is_refused_and_costs_the_cache_nothing() {
    let mut session = seeing("idefics3").load();
    let expected = reply(&mut session, &[about(0, "é")]);
    let changed = |change: fn(&mut Message)| {
        let mut message = about(0, "é");
        change(&mut message);
        message
    };
    for (message, code) in [
        (showing(&[&file("turned-1.jpg")[..700]], "Hi"), Code::PictureDamaged),
        (showing(&[&file("unreadable.avif")], "Hi"), Code::PictureUnsupported),
        (showing(&[&png_header(20_000, 20_000)], "Hi"), Code::PictureTooLarge),
        (changed(|it| it.pictures = vec![it.pictures[0].clone(); MAX_PICTURES + 1]), Code::PictureTooLarge),
        (changed(|it| it.pictures[0].offset = 1), Code::InputInvalid),
        (changed(|it| it.pictures[0].offset = 3), Code::InputInvalid),
        (changed(|it| it.role = Role::System), Code::InputInvalid),
    ] {
        reply(&mut session, &[message]).refused(code);
    }
    assert_eq!(reply(&mut session, &[about(0, "é")]).usage().cached_tokens, expected.usage().prompt_tokens - 1);
}

#[test]
fn an_animation_and_a_missing_processor_config_are_noted_once() {
    let files = seeing("gemma3");
    fs::remove_file(files.path.join("preprocessor_config.json")).unwrap();
    let mut session = files.load();
    let notes = |run: Run| {
        let is_note = |code: &Code| matches!(code, Code::PictureAnimated | Code::ProcessorMissing);
        run.codes().into_iter().filter(is_note).collect::<Vec<_>>()
    };
    let first = showing(&[&file("animated.gif")], "Hi");
    assert_eq!(notes(reply(&mut session, &[user("Hi")])), []);
    assert_eq!(
        notes(reply(&mut session, std::slice::from_ref(&first))),
        [Code::PictureAnimated, Code::ProcessorMissing]
    );
    assert_eq!(notes(reply(&mut session, &[first, assistant("", "A."), about(0, "And?")])), []);
}

#[test]
fn the_tower_counts_for_memory_and_a_chat_in_text_does_not_need_it() {
    let files = seeing("qwen3_5");
    let report = files.check().report().clone();
    let Vision::Ready { bytes } = report.vision else { panic!("{report:?}") };
    let with_free = |free| {
        let options = with(|options: &mut LoadOptions| options.memory_free = Some(free));
        Session::default().run(Request::Check { path: files.path.clone(), options })
    };
    let needed = report.memory.total_bytes() + bytes;
    assert_eq!(with_free(needed).report().vision, report.vision);
    let short = with_free(needed - 1);
    assert!(matches!(short.report().vision, Vision::Unusable { .. }));
    assert!(short.only(Code::VisionIgnored).message.contains("is free"));

    // Decoding this picture would take most of a gigabyte.
    let mut session = Session::with_memory_gauge(|| Some(100 << 20));
    session.switch_to(&files.path).report();
    choices(&reply(&mut session, &[user("Hi")]));
    let run = reply(&mut session, &[showing(&[&png_header(10_000, 10_000)], "Hi")]);
    assert!(run.refused(Code::MemoryShort).message.contains("vision tower"));
    choices(&reply(&mut session, &[about(0, "Hi")]));
}

#[test]
fn a_projector_is_not_read_before_the_first_picture_and_a_changed_one_costs_only_pictures() {
    let files = seeing("gguf-qwen3_5");
    let mut session = files.load();
    // Touching a page of the mapping would now end the process.
    fs::File::create(files.path.with_file_name("mmproj-model.gguf")).unwrap();
    choices(&reply(&mut session, &[user("Hi")]));
    measure(&mut session, &patterned(60, 30, 0), PictureDetail::Normal);
    reply(&mut session, &[about(0, "Hi")]).refused(Code::ModelChanged);
    choices(&reply(&mut session, &[user("Hello")]));
}
