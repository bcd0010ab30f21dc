//! The clipboard's key, with scripts in the place of the system's programs.
#![cfg(target_os = "linux")]

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use super::{WAITING, last_sent, send_alone, with_pictures};
use crate::open;
use crate::support::Sandbox;
use crate::support::pty::{ESC, IDLE};

/// Makes `program` the only one on the path. It lists the file `types`, and gives the file that is named after a type's
/// second half.
fn install(sandbox: &mut Sandbox, program: &str) {
    let script = "#!/bin/sh\nPATH=/usr/bin:/bin\nfor last; do :; done\n\
        case $last in --list-types|TARGETS) exec cat types;; *) exec cat \"${last#*/}\";; esac\n";
    fs::set_permissions(sandbox.write(&format!("bin/{program}"), script), Permissions::from_mode(0o755)).unwrap();
    sandbox.set("PATH", sandbox.path("bin"));
}

#[test]
fn the_key_attaches_the_clipboards_picture_or_its_files() {
    for program in ["wl-paste", "xclip"] {
        let (mut sandbox, server) = with_pictures();
        install(sandbox.set("WAYLAND_DISPLAY", "none").set("DISPLAY", "none"), program);
        let copy = |name: &str| fs::copy(sandbox.path(name), sandbox.path("png")).unwrap();
        sandbox.write("types", "text/html\nimage/bmp\nimage/png\n");
        copy("wide.png");
        let mut chat = open(&sandbox, &["script"]);
        chat.ctrl('v').see("[clipboard-1 · 200×100]").ctrl('v').see("attached already, as clipboard-1");
        copy("tall.png");
        chat.press("\x1bv").see("[clipboard-2 · 60×120]");
        sandbox.write("types", "text/plain\ntext/uri-list\n");
        sandbox.write("uri-list", format!("file://{}\r\n", sandbox.path("wide.png").display()));
        send_alone(chat.ctrl('v').see("[wide.png")).see("Fine.");
        assert_eq!(last_sent(&server), ["<200x100><60x120><200x100>"]);
    }
}

#[test]
fn the_key_says_why_it_has_no_picture() {
    let (mut sandbox, _server) = with_pictures();
    open(&sandbox, &["script"]).ctrl('v').see("There is no clipboard here");
    install(sandbox.set("DISPLAY", "none"), "wl-paste");
    open(&sandbox, &["script"]).ctrl('v').see("xclip on X11");

    install(&mut sandbox, "xclip");
    let mut chat = open(&sandbox, &["script"]);
    chat.ctrl('v').see("holds no picture");
    sandbox.write("types", "image/tiff\n");
    chat.ctrl('v').see("is image/tiff");
    sandbox.write("types", "image/png\n");
    std::os::unix::fs::symlink("/dev/zero", sandbox.path("png")).unwrap();
    chat.ctrl('v').see("over the limit of 50 MB");

    // Nothing ever writes to this pipe, as with an application that hangs.
    fs::remove_file(sandbox.path("png")).unwrap();
    assert!(std::process::Command::new("mkfifo").arg(sandbox.path("png")).status().unwrap().success());
    chat.ctrl('v').see("reading the clipboard").press(ESC).see_no("reading").ctrl('v').see("within 5 s").see(IDLE);
    assert!(!chat.shows(WAITING));

    open(sandbox.set("SSH_TTY", "/dev/pts/0"), &["script"]).ctrl('v').see("Over ssh");
}
