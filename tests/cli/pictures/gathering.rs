//! Which files are taken as pictures, and which are refused. A mock server shows what arrives.

use image::ImageFormat;
use serde_json::{Value, json};

use super::{image_part, photograph, picture, png, run, sent};
use crate::{answering, assert_has};

#[test]
fn pictures_are_known_by_their_contents_and_keep_their_order() {
    let (sandbox, server) = answering(&["Seen."]);
    sandbox.write("a.txt", png(4, 3));
    sandbox.write("b", picture(6, 5, ImageFormat::WebP));
    sandbox.write("c.png", picture(8, 7, ImageFormat::Gif));
    sandbox.write("note", "GIF89a is a format.");
    let arguments = "ask -m far -f a.txt -f note -f b -f c.png -f a.txt Well? --json";
    let asked = sandbox.run_with_input(&arguments.split(' ').collect::<Vec<_>>(), &photograph("")).expect(0);
    assert_eq!(sent(&server), ["<4×3>File note:\n```\nGIF89a is a format.\n```\n\n<6×5><8×7><32×48>Well?"]);
    let piped = json!({"name": "standard input", "format": "JPEG", "width": 32, "height": 48, "seen": null});
    assert_eq!(asked.json()["pictures"][3], piped);
    assert_has(&asked.stderr, &["Attached b (WebP, 6×5)\n"]);

    sandbox.run_with_input(&["ask", "-m", "far", "-f", "-"], &png(2, 9)).expect(0);
    assert_eq!(sent(&server), ["<2×9>"]);
}

#[test]
fn a_folder_gives_its_pictures_only_if_there_is_no_text() {
    let (sandbox, server) = answering(&["Seen."]);
    sandbox.write("p/read.md", "Text");
    sandbox.write("p/shots/1.png", png(1, 1));
    sandbox.write("p/shots/2.PNG", png(2, 2));
    sandbox.write("p/shots/cut.png", &png(3, 3)[..45]);
    let text = "File p/read.md:\n```\nText\n```\n\n";
    for (files, expected, reasons) in [
        ("p", text.to_owned(), "picture picture picture"),
        ("p/shots -f p/read.md", text.to_owned(), "picture picture picture"),
        ("p/shots", "<1×1><2×2>".to_owned(), "damaged"),
        ("p/shots/*", "<1×1><2×2>".to_owned(), "damaged"),
        ("p/**/*.{md,png}", format!("{text}<1×1>"), "damaged"),
        ("p -f p/shots/2.PNG", format!("{text}<2×2>"), "picture picture"),
    ] {
        let json = run(&sandbox, &format!("ask -m far --no-save -f {files}")).expect(0).json();
        let left_out: Vec<_> =
            json["left_out"].as_array().unwrap().iter().map(|it| it["reason"].as_str().unwrap()).collect();
        assert_eq!((sent(&server), left_out.join(" ")), (vec![expected], reasons.to_owned()), "{files}");
    }
    (0..33).for_each(|number| drop(sandbox.write(&format!("many/{number}.png"), png(1, 1))));
    assert_has(&run(&sandbox, "ask -m far -f many").expect(1).diagnostic("input-invalid"), &["33 pictures", "32"]);
}

#[test]
fn what_no_model_could_read_is_refused_by_name_wherever_it_comes_from() {
    let (sandbox, server) = answering(&["Seen."]);
    let jpeg = picture(200, 200, ImageFormat::Jpeg);
    let mut huge = jpeg.clone();
    let frame = huge.windows(2).position(|marker| marker == b"\xff\xc0").unwrap();
    huge[frame + 5..frame + 9].copy_from_slice(&[0x75, 0x30, 0x75, 0x30]);
    for (file, cause, code) in [
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic".to_vec(), "HEIC", "picture-unsupported"),
        (b"\0\0\0\x18ftypavif\0\0\0\0mif1avif".to_vec(), "AVIF", "picture-unsupported"),
        (png(40, 40)[..70].to_vec(), "PNG file is damaged", "picture-damaged"),
        (jpeg[..jpeg.len() / 2].to_vec(), "JPEG file is damaged", "picture-damaged"),
        (huge, "30000×30000", "picture-too-large"),
    ] {
        sandbox.write("photo", &file);
        assert_has(&run(&sandbox, "ask -m far -f photo").expect(1).diagnostic("input-invalid"), &["photo", cause]);
        let piped = sandbox.run_with_input(&["ask", "-m", "far", "--json"], &file).expect(1);
        assert_has(&piped.diagnostic("input-invalid"), &["standard input", cause]);
        sandbox.write("m.json", json!([{"role": "user", "content": [image_part(&file)]}]).to_string());
        assert_has(
            &run(&sandbox, "ask -m far --messages m.json").expect(1).diagnostic(code),
            &["part 1 of message 1", cause],
        );
    }
    sandbox.write("page.png", "<!doctype html><title>Not found</title>");
    sandbox.write("good.png", png(2, 2));
    for (typed, cause) in [("page.png", "failed download"), ("good.png:1-2", "no lines")] {
        assert_has(
            &run(&sandbox, &format!("ask -m far -f {typed}")).expect(1).diagnostic("input-invalid"),
            &[typed, cause],
        );
    }
    assert!(server.requests().is_empty());
}

#[test]
fn image_parts_keep_their_places_and_no_url_is_opened() {
    let (sandbox, server) = answering(&["Seen."]);
    let ask = |role: &str, content: Value| {
        sandbox.write("m.json", json!([{"role": role, "content": content}]).to_string());
        run(&sandbox, "ask -m far --messages m.json")
    };
    let text = |text: &str| json!({"type": "text", "text": text});
    let url = |url: &str| json!({"type": "image_url", "image_url": {"url": url}});
    sandbox.write("a.png", png(1, 1));
    for (role, part, cause) in [
        ("user", url(&format!("{}/a.png", server.url())), "not a data: URL"),
        ("user", url("a.png"), "not a data: URL"),
        ("user", url("data:image/png;base64,iVB*"), "base64 is damaged"),
        ("user", json!({"type": "input_audio"}), "input_audio"),
        ("user", json!("Hi"), "type"),
        ("assistant", image_part(&png(1, 1)), "assistant"),
    ] {
        assert_has(
            &ask(role, json!([text("a"), part])).expect(1).diagnostic("input-invalid"),
            &["Part 2 of message 1", cause],
        );
    }
    assert!(server.requests().is_empty());

    let plain = image_part(&png(6, 5))["image_url"]["url"].as_str().unwrap().to_owned();
    let wrapped = format!("{}\r\n{}", &plain[..76], plain[76..].trim_end_matches('='));
    let second = json!({"type": "input_image", "image_url": wrapped, "detail": "high"});
    let asked =
        ask("user", json!([text("Is é "), image_part(&png(4, 3)), text(" or"), text(" this"), second])).expect(0);
    assert_eq!(sent(&server), ["Is é <4×3> or this<6×5>"]);
    assert_has(&asked.diagnostic("setting-ignored"), &["--picture-detail"]);
    assert_eq!(asked.json()["pictures"][1]["name"], "picture 2 of message 1");
}
