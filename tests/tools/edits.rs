//! The built-in tools that change files.

use std::os::unix::fs::{PermissionsExt, symlink};

use crate::*;

fn edit(old: &str, new: &str) -> Value {
    json!({"path": "a.txt", "old_text": old, "new_text": new})
}

/// The diffs are those of `diff -u`.
#[test]
fn a_change_is_shown_first_and_then_written() {
    let mut bench = Bench::built_in("");
    let file = bench.sandbox.write("work/a.txt", "one\ntwo\nthree");
    fs::set_permissions(&file, fs::Permissions::from_mode(0o750)).unwrap();
    let preview = bench.preview("edit_file", edit("two", "2\n2")).unwrap();
    let diff = "--- a/a.txt\n+++ b/a.txt\n@@ -1,3 +1,4 @@\n one\n-two\n+2\n+2\n three\n\\ No newline at end of file\n";
    assert_eq!(preview.diff.as_deref(), Some(diff));
    assert_eq!(fs::read_to_string(&file).unwrap(), "one\ntwo\nthree");
    assert_eq!(bench.done("edit_file", edit("two", "2\n2")), "Changed a.txt: 2 lines added, 1 removed.");
    assert_eq!(fs::read_to_string(&file).unwrap(), "one\n2\n2\nthree");
    assert_eq!(fs::metadata(&file).unwrap().permissions().mode() & 0o777, 0o750);
    assert_eq!(bench.preview("edit_file", edit("one", "1")).unwrap().scope_key, preview.scope_key);

    let create = json!({"path": "new/b.txt", "text": "hi\n"});
    let diff = bench.preview("write_file", create.clone()).unwrap().diff;
    assert_eq!(diff.as_deref(), Some("--- /dev/null\n+++ b/new/b.txt\n@@ -0,0 +1 @@\n+hi\n"));
    assert!(!bench.sandbox.path("work/new").exists());
    assert_eq!(bench.done("write_file", create), "Created new/b.txt with 1 line.");
    assert_eq!(fs::read_dir(bench.sandbox.path("work/new")).unwrap().count(), 1);
    let other = json!({"path": "new/b.txt", "old_text": "hi", "new_text": ""});
    assert_ne!(bench.preview("edit_file", other).unwrap().scope_key, preview.scope_key);
}

#[test]
fn a_file_keeps_its_encoding_and_its_line_ends() {
    let encodings: [fn(&str) -> Vec<u8>; 4] = [
        |text| text.into(),
        |text| format!("\u{feff}{text}").into(),
        |text| format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
        |text| format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_be_bytes).collect(),
    ];
    let mut bench = Bench::built_in("");
    for encode in encodings {
        for (before, (tool, arguments), after) in [
            ("é\r\nb\r\nc\r\n", ("edit_file", edit("b\nc", "😀\ny\nz")), "é\r\n😀\r\ny\r\nz\r\n"),
            ("a\r\nb\r\n", ("edit_file", edit("\nb", "!")), "a!\r\n"),
            ("a\r\nb\r\n", ("edit_file", edit("a\n", "")), "b\r\n"),
            ("a\r\nb\nc\r\nd\r\n", ("edit_file", edit("b\n", "x\ny\n")), "a\r\nx\ny\nc\r\nd\r\n"),
            ("a\r\n", ("write_file", json!({"path": "a.txt", "text": "x\ny\n"})), "x\r\ny\r\n"),
        ] {
            let file = bench.sandbox.write("work/a.txt", encode(before));
            bench.done(tool, arguments);
            assert_eq!(fs::read(file).unwrap(), encode(after), "{before:?}");
        }
    }
}

#[test]
fn an_edit_that_cannot_be_made_is_refused_before_the_user_is_asked() {
    let mut bench = Bench::built_in("");
    for (bytes, arguments, expected) in [
        (&b"aaa"[..], edit("aa", "b"), "more than once"),
        (b"a", edit("b", "c"), "does not occur"),
        (b"a", edit("", "c"), "is empty"),
        (b"a", edit("a", "a"), "already"),
        (b"caf\xe9", edit("caf", "b"), "not UTF-8"),
        (b"a\0", edit("a", "b"), "binary"),
    ] {
        bench.sandbox.write("work/a.txt", bytes);
        // The model learns nothing of the file until the user has been asked.
        assert_has(&bench.preview("edit_file", arguments.clone()).unwrap().diff.unwrap(), &["will fail", expected]);
        assert_has(&bench.failed("edit_file", arguments), &[expected]);
    }
    fs::set_permissions(bench.sandbox.write("work/a.txt", "a"), fs::Permissions::from_mode(0o444)).unwrap();
    assert_has(&bench.failed("edit_file", edit("a", "b")), &["read-only"]);
}

#[test]
fn an_edit_is_refused_if_its_file_has_changed_since_the_preview() {
    let mut bench = Bench::built_in("");
    let file = bench.sandbox.write("work/a.txt", "one");
    bench.preview("edit_file", edit("one", "1")).unwrap();
    fs::write(&file, "one, and the user's own").unwrap();
    assert_has(&bench.failed("edit_file", edit("one", "1")), &["no longer as it was"]);
    assert_eq!(fs::read_to_string(&file).unwrap(), "one, and the user's own");

    let create = json!({"path": "b.txt", "text": "x"});
    bench.preview("write_file", create.clone()).unwrap();
    bench.sandbox.write("work/b.txt", "");
    assert_has(&bench.failed("write_file", create), &["no longer as it was"]);

    let (inside, outside) = (bench.sandbox.write("work/sub/a.txt", "one"), bench.sandbox.write("outside/a.txt", "one"));
    let replace = json!({"path": "sub/a.txt", "text": "x"});
    bench.preview("write_file", replace.clone()).unwrap();
    fs::remove_dir_all(inside.parent().unwrap()).unwrap();
    symlink("../outside", inside.parent().unwrap()).unwrap();
    bench.failed("write_file", replace);
    assert_eq!(fs::read_to_string(outside).unwrap(), "one");
}
