//! PDFs, Word documents and web pages arrive as their text, and what cannot be read is refused as what it is.
//!
//! Tests of a layout call the library. Tests of refusals and limits run the program, which parses in a child process.

use std::path::Path;

use sconce::documents::{self, Document, Refusal};
use sconce_engine::Control;
use sconce_session::Range;

use crate::support::documents::{SCAN, docx, docx_of, drawn_pdf, pdf, run, text_at, zip};
use crate::support::{Finished, openai};
use crate::with_server;

fn read(name: &str, bytes: &[u8], range: Option<(usize, usize)>) -> Result<Document, Refusal> {
    let range = range.map(|(first, last)| Range { first, last: Some(last) });
    documents::read(bytes, Some(Path::new(name)), range, &Control::default())
}

fn text(name: &str, bytes: impl AsRef<[u8]>) -> String {
    read(name, bytes.as_ref(), None).unwrap().text
}

fn page(content: String) -> String {
    text("a.pdf", drawn_pdf(&[content], ""))
}

/// Draws lines downwards from the top of a column.
fn column(x: f32, lines: &[&str]) -> Vec<String> {
    lines.iter().enumerate().map(|(row, line)| text_at(x, 700.0 - 12.0 * row as f32, 10.0, line)).collect()
}

fn rule(from: (f32, f32), to: (f32, f32)) -> String {
    format!("{} {} m {} {} l S\n", from.0, from.1, to.0, to.1)
}

/// Asks a mock server about a file, or about a pipe if there is no name. Returns the message that the server got.
fn ask(name: Option<&str>, bytes: &[u8]) -> (Finished, Option<String>) {
    let server = openai::serve([openai::says("Done.")]);
    let sandbox = with_server(&server, "");
    let finished = match name {
        Some(name) => {
            sandbox.write(name, bytes);
            sandbox.run(&["ask", "-m", "far", "--file", name, "Summarize."])
        }
        None => sandbox.run_with_input(&["ask", "-m", "far"], bytes),
    };
    let request = server.requests().into_iter().find(|request| request.method == "POST");
    (finished, request.map(|request| request.json()["messages"][0]["content"].as_str().unwrap().to_owned()))
}

#[track_caller]
fn assert_refused(name: &str, bytes: &[u8], cause: &str) {
    let (finished, sent) = ask(Some(name), bytes);
    assert!(finished.status != 0 && sent.is_none(), "{name} was sent: {finished:?}");
    assert!(finished.stderr.contains(name) && finished.stderr.contains(cause), "{cause}: {finished:?}");
}

#[test]
fn each_format_reaches_the_model_as_text_from_a_file_and_from_a_pipe() {
    let html = b"<!DOCTYPE html><style>p{color:red}</style><p>Otters hold hands.".to_vec();
    for (name, bytes) in
        [("a.pdf", pdf(&["Otters hold hands."])), ("a.docx", docx(&["Otters hold hands."])), ("a.html", html)]
    {
        for name in [Some(name), None] {
            let (finished, sent) = ask(name, &bytes);
            finished.expect(0);
            let sent = sent.unwrap();
            assert!(sent.contains("Otters hold hands.") && !sent.contains("color") && sent.len() < 150, "{sent}");
        }
    }
}

#[test]
fn pages_are_numbered_and_a_range_counts_them() {
    let file = pdf(&["One", "Two", "Three"]);
    assert_eq!(text("a.pdf", &file), "[page 1]\nOne\n\n[page 2]\nTwo\n\n[page 3]\nThree\n");
    assert_eq!(read("a.pdf", &file, Some((2, 2))).unwrap().text, "[page 2]\nTwo\n");
    assert_eq!(read("a.pdf", &file, Some((3, 9))).unwrap().warnings, ["It has only 3 pages, so the range ends there."]);
    let refusal = Refusal::Refused { kind: "out of range", reason: "it has only 3 pages".to_owned() };
    assert_eq!(read("a.pdf", &file, Some((4, 5))), Err(refusal));
}

#[test]
fn two_columns_are_read_one_after_the_other_in_whatever_order_they_are_drawn() {
    let left = [
        "The otter spends most of the day in the wa-",
        "ter and comes to the bank only when it is",
        "tired of the cold or has caught a large fish",
        "that it cannot manage to eat there, and so",
    ];
    let right = [
        "it is seldom seen by the people who walk",
        "along the river in the early morning light,",
        "although they often find its prints in the",
        "soft mud beside the roots of the willows.",
    ];
    let title = text_at(200.0, 730.0, 14.0, "Notes on the otters of the river");
    let expected =
        format!("Notes on the otters of the river\n\n{} {}\n", left.join(" ").replace("- ", ""), right.join(" "));
    let (left, right) = (column(90.0, &left), column(310.0, &right));
    assert_eq!(page(title.clone() + &left.concat() + &right.concat()), expected);
    assert_eq!(
        page(right.iter().zip(&left).map(|(right, left)| right.clone() + left).collect::<String>() + &title),
        expected
    );
}

#[test]
fn a_hyphen_at_the_end_of_a_line_stays_if_the_document_spells_the_word_so() {
    let file = pdf(&["A well-known otter.\n\n\nIt is well-\nknown for an exam-\nple."]);
    assert_eq!(text("a.pdf", file), "A well-known otter.\n\nIt is well-known for an example.\n");
}

#[test]
fn ligatures_are_spelled_out_and_text_that_is_drawn_twice_is_read_once() {
    let ligature = "BT /F1 10 Tf 72 700 Td (o) Tj /Span<</ActualText<FEFFFB03>>> BDC (X) Tj EMC (ce) Tj ET\n";
    assert_eq!(
        page(ligature.to_owned() + &text_at(72.0, 688.0, 10.0, "Bold") + &text_at(72.3, 688.0, 10.0, "Bold")),
        "office\nBold\n"
    );
}

#[test]
fn scripts_and_fractions_keep_their_meaning() {
    let scripts = "BT /F1 10 Tf 72 700 Td (10) Tj /F1 7 Tf 4 Ts (23) Tj /F1 10 Tf 0 Ts ( of H) Tj \
                   /F1 7 Tf -2 Ts (2) Tj /F1 10 Tf 0 Ts (O) Tj ET";
    assert_eq!(page(scripts.to_owned()), "10^{23} of H_2O\n");
    // In Helvetica, "a+b" is 1.696 ems wide and "2" is 0.556.
    let fraction = [
        text_at(72.0, 700.0, 10.0, "y ="),
        text_at(90.0, 707.0, 10.0, "a+b"),
        rule((90.0, 702.5), (106.96, 702.5)),
        text_at(95.7, 693.0, 10.0, "2"),
    ];
    assert_eq!(page(fraction.concat()), "y = ((a+b)/2)\n");
}

#[test]
fn a_table_without_rules_keeps_its_empty_cells_in_place() {
    let columns = [(72.0, ["Item", "Nails", "Glue"]), (200.0, ["Count", "", "3"]), (300.0, ["Price", "2.50", "4.00"])];
    let drawn = columns.map(|(x, cells)| column(x, &cells).concat()).concat();
    assert_eq!(page(drawn), "| Item | Count | Price |\n|---|---|---|\n| Nails |  | 2.50 |\n| Glue | 3 | 4.00 |\n");
}

#[test]
fn a_ruled_cell_may_have_several_lines() {
    let cells =
        column(75.0, &["Name", "Otter"]).concat() + &column(175.0, &["Habit", "Sleeps on", "its back"]).concat();
    let flat = [710.0, 697.0, 670.0].map(|y| rule((70.0, y), (270.0, y))).concat();
    let upright = [70.0, 170.0, 270.0].map(|x| rule((x, 710.0), (x, 670.0))).concat();
    assert_eq!(page(cells + &flat + &upright), "| Name | Habit |\n|---|---|\n| Otter | Sleeps on its back |\n");
}

#[test]
fn code_keeps_its_indentation_and_a_turned_page_is_read() {
    let code = "BT /F2 10 Tf 12 TL 72 700 Td (if ready:) Tj (    start\\(\\)  # now) ' ET".to_owned();
    assert_eq!(page(code.clone()), "if ready:\n    start()  # now\n");
    assert_eq!(text("a.pdf", drawn_pdf(&[code], "/Rotate 90")), "if ready:\n    start()  # now\n");
}

#[test]
fn comments_and_the_values_of_fields_are_read() {
    let entries = "/Annots[<</Subtype/Text/Contents(Check this)>><</Subtype/Widget/T(Name)/V(Ada)>>]";
    let file = drawn_pdf(&column(72.0, &["Form"]), entries);
    assert_eq!(text("a.pdf", file), "Form\n\n[comment: Check this]\n[field Name: Ada]\n");
}

#[test]
fn a_partly_scanned_pdf_is_sent_with_a_warning_that_names_the_pages() {
    let pages = [text_at(72.0, 700.0, 10.0, "Typed"), SCAN.to_owned(), SCAN.to_owned()];
    let (finished, sent) = ask(Some("a.pdf"), &drawn_pdf(&pages, ""));
    assert!(finished.expect(0).stderr.contains("scanned page or a picture on pages 2-3"));
    assert!(sent.unwrap().contains("Typed\n\n[page 2: a picture, which is left out]"));
}

#[test]
fn text_on_a_background_is_no_scan_but_a_layer_from_ocr_is_named() {
    let warnings = |mode: &str| {
        let content = format!("{SCAN}{mode} Tr {}", text_at(200.0, 400.0, 20.0, "Welcome"));
        read("a.pdf", &drawn_pdf(&[content], ""), None).unwrap().warnings
    };
    assert_eq!(warnings("0"), [""; 0]);
    assert_eq!(warnings("3"), ["The text of page 1 was made from a scan by OCR, and may have errors."]);
}

/// Replaces the first `old` in a PDF. The reader finds the objects again although they have moved.
fn edited(file: &[u8], old: &str, new: &str) -> Vec<u8> {
    let text = str::from_utf8(file).unwrap();
    assert!(text.contains(old));
    text.replacen(old, new, 1).into_bytes()
}

#[test]
fn a_pdf_that_is_damaged_in_part_says_so() {
    let file = pdf(&["One", "Two"]);
    let warnings = |file: &[u8]| read("a.pdf", file, None).unwrap().warnings.concat();
    assert!(warnings(&edited(&file, "<</Length", "<</Filter/FlateDecode/Length")).contains("damaged on page 1"));
    assert!(warnings(&edited(&file, "/Contents 9", "/Contents 99")).contains("damaged on page 2"));
    let broken_font = "/WinAnsiEncoding/ToUnicode 20 0 R>>\nendobj\n20 0 obj\n<</Filter/FlateDecode/Length 4>>\nstream\njunk\nendstream";
    assert!(warnings(&edited(&file, "/WinAnsiEncoding>>", broken_font)).contains("damaged on pages 1-2"));
    assert!(warnings(&edited(&file, "8 0 R ]", "88 0 R]")).contains("only 1 of its 2 pages"));
    assert!(warnings(&file[..file.len() - 20]).contains("its end is missing"));
}

#[test]
fn what_cannot_be_read_is_refused_as_what_it_is() {
    let stamped = format!("{SCAN}{}", text_at(400.0, 20.0, 8.0, "Scanned with a phone"));
    assert_refused("scan.pdf", &drawn_pdf(&[stamped], ""), "scanned PDF");
    assert_refused("glyphs.pdf", &drawn_pdf(&["BT /F3 10 Tf 72 700 Td (abc) Tj ET".to_owned()], ""), "which letters");
    let key = "00".repeat(32);
    let lock = format!("/Root 1 0 R/ID[<01><01>]/Encrypt<</Filter/Standard/V 1/R 2/P -4/O<{key}>/U<{key}>>>");
    assert_refused("locked.pdf", &edited(&pdf(&["Secret"]), "/Root 1 0 R", &lock), "needs a password");
    assert_refused("cut.pdf", &pdf(&["Text"])[..200], "damaged PDF");
    assert_refused("blank.pdf", &pdf(&[""]), "without text");
    assert_refused("paper.pdf", b"<!DOCTYPE html><p>Please sign in", "a web page");
    assert_refused("cut.docx", &docx(&["Text"])[..400], "damaged Word document");
    assert_refused("tags.docx", &docx_of("<w:p>", &[]), "not valid XML");
    let office = |stream: &str| {
        [b"\xD0\xCF\x11\xE0".to_vec(), stream.encode_utf16().flat_map(u16::to_le_bytes).collect()].concat()
    };
    assert_refused("locked.docx", &office("EncryptedPackage"), "encrypted Office document");
    assert_refused("old.doc", &office("WordDocument"), "Word 97-2003");
    assert_refused("book.xlsx", &zip(&[("xl/workbook.xml", "")]), "Excel workbook");
    assert_refused("notes.txt", b"8BPS\0\x01\0\0\0\0\0\0", "PSD image");
    assert_refused(
        "app.html",
        b"<!DOCTYPE html><div id=root></div><script src=a.js></script>",
        "until its scripts run",
    );
}

#[test]
fn a_zip_bomb_is_refused_by_its_stated_size_and_a_false_size_is_not_believed() {
    let stating = |size: u32| {
        let mut file = zip(&[("word/document.xml", " ".repeat(100_000))]);
        // The ZIP specification puts the unpacked size at byte 24 of an entry in the central directory.
        let entry = file.windows(4).rposition(|bytes| bytes == b"PK\x01\x02").unwrap();
        file[entry + 24..entry + 28].copy_from_slice(&size.to_le_bytes());
        file
    };
    assert_refused("bomb.docx", &stating(2_000_000_000), "over the limit");
    assert!(ask(Some("liar.docx"), &stating(10)).1.is_none());
}

#[test]
fn a_parser_that_overflows_its_stack_or_its_memory_ends_in_a_refusal() {
    let depth = 1_000_000;
    assert_refused("deep.docx", &docx_of(&("<a>".repeat(depth) + &"</a>".repeat(depth)), &[]), "nested too deeply");
    let cells = "<td colspan=1000 rowspan=0>x".repeat(50);
    assert_refused("wide.html", format!("<html><table><tr>{cells}{}", "<tr>".repeat(2000)).as_bytes(), "out of memory");
}

#[test]
fn mutated_documents_are_read_or_refused() {
    let mut random = fastrand::Rng::with_seed(7);
    let original = pdf(&["A well-\nknown line", "Another"]);
    let mut refused = 0;
    for _ in 0..150 {
        let mut file = original.clone();
        for _ in 0..random.usize(1..40) {
            let place = random.usize(8..file.len());
            file[place] = random.choice(*b"0123456789-. /<>[]()R").unwrap();
        }
        match read("a.pdf", &file, None) {
            Ok(document) => assert!(!document.text.trim().is_empty() && !document.text.contains('\u{AD}')),
            Err(_) => refused += 1,
        }
    }
    assert!((1..150).contains(&refused), "{refused}");
}

#[test]
fn a_cancelled_job_reads_nothing() {
    let control = Control::default();
    control.cancel();
    assert_eq!(documents::read(&pdf(&["Text"])[..], None, None, &control), Err(Refusal::Cancelled));
}

fn paragraph(properties: &str, runs: &str) -> String {
    format!("<w:p><w:pPr>{properties}</w:pPr>{runs}</w:p>")
}

#[test]
fn word_headings_and_lists_get_the_numbers_that_word_shows() {
    let styles = r#"<w:style w:styleId="berschrift2"><w:name w:val="heading 2"/></w:style>"#;
    let level = |depth, format, text| {
        format!(
            r#"<w:lvl w:ilvl="{depth}"><w:start w:val="1"/><w:numFmt w:val="{format}"/><w:lvlText w:val="{text}"/></w:lvl>"#
        )
    };
    let numbering = format!(
        r#"<w:abstractNum w:abstractNumId="0">{}{}</w:abstractNum><w:num w:numId="1"><w:abstractNumId w:val="0"/></w:num>"#,
        level(0, "decimal", "%1."),
        level(1, "lowerLetter", "%1(%2)")
    );
    let item = |(depth, text)| {
        paragraph(&format!(r#"<w:numPr><w:ilvl w:val="{depth}"/><w:numId w:val="1"/></w:numPr>"#), &run(text))
    };
    let items = [(0, "Rent"), (1, "Due"), (1, "Late"), (0, "Pets"), (1, "Otters")].map(item).concat();
    let body = paragraph(r#"<w:pStyle w:val="berschrift2"/>"#, &run("Terms")) + &items;
    assert_eq!(
        text("a.docx", docx_of(&body, &[("styles", styles), ("numbering", &numbering)])),
        "## Terms\n\n1. Rent\n    1(a) Due\n    1(b) Late\n2. Pets\n    2(a) Otters\n"
    );
}

#[test]
fn word_tables_keep_merged_cells_in_their_columns() {
    let cell = |properties: &str, text: &str| {
        format!("<w:tc><w:tcPr>{properties}</w:tcPr>{}</w:tc>", paragraph("", &run(text)))
    };
    let rows = [
        cell("", "Site") + &cell(r#"<w:gridSpan w:val="2"/>"#, "Count"),
        cell(r#"<w:vMerge w:val="restart"/>"#, "Weir") + &cell("", "1") + &cell("", "a|b"),
        cell("<w:vMerge/>", "") + &cell("", "") + &cell("", "4"),
    ];
    let table = format!("<w:tbl><w:tr>{}</w:tr></w:tbl>", rows.join("</w:tr><w:tr>"));
    let expected = "| Site | Count | Count |\n|---|---|---|\n| Weir | 1 | a\\|b |\n| Weir |  | 4 |\n";
    assert_eq!(text("a.docx", docx_of(&table, &[])), expected);
}

#[test]
fn word_footnotes_links_equations_and_tracked_changes_are_read() {
    let math = |text: &str| format!("<m:r><m:t>{text}</m:t></m:r>");
    let square = format!("<m:sSup><m:e>{}</m:e><m:sup>{}</m:sup></m:sSup>", math("x"), math("2"));
    let runs = [
        format!("<w:del>{}</w:del><w:ins>{}</w:ins>", run("Old "), run("New ")),
        format!(r#"<w:hyperlink r:id="link">{}</w:hyperlink>"#, run("proof")),
        r#"<w:r><w:footnoteReference w:id="5"/></w:r><w:r><w:rPr><w:vanish/></w:rPr><w:t>hidden</w:t></w:r>"#
            .to_owned(),
        format!("{}<m:oMath><m:f><m:num>{square}</m:num><m:den>{}</m:den></m:f></m:oMath>", run(": "), math("3")),
    ];
    let note = format!(r#"<w:footnote w:id="5">{}</w:footnote>"#, paragraph("", &run("By Euler.")));
    let document = read("a.docx", &docx_of(&paragraph("", &runs.concat()), &[("footnotes", &note)]), None).unwrap();
    assert_eq!(document.text, "New [proof](https://example.com/)[^1]: ((x^2)/3)\n\n[^1]: By Euler.\n");
    assert_eq!(document.warnings, ["It has tracked changes, and is read as if they were all accepted."]);
}

#[test]
fn a_saved_page_of_one_sentence_is_one_sentence() {
    let junk = "QUJD".repeat(10_000);
    let page = format!(
        "\u{FEFF}<!-- saved from url=(0014)about:internet -->\r\n<!DOCTYPE html><html><head><style>.{junk}{{}}</style>\
         <script>{junk}</script></head><body><svg><path d='{junk}'/></svg><p hidden>{junk}</p>\
         <p>Fish &amp; <a href='data:text/plain;base64,{junk}'>chips</a>.<img alt='' src='data:image/png;base64,{junk}'>"
    );
    assert_eq!(text("a.html", page), "Fish & chips.\n");
}

#[test]
fn a_page_keeps_its_headings_lists_code_tables_and_formulas() {
    let page = "<html><h2>Plan</h2><ol start=3><li>Dig<ul><li>deep</ul></ol><pre>a\n  b</pre>\
                <table><tr><th>Site<th>Count<tr><td rowspan=2>Weir<td>1<tr><td>2</table>\
                <p>10<sup>3</sup> <math><msqrt><mi>x</mi></msqrt></math>";
    let expected = "## Plan\n\n3. Dig\n   - deep\n\n```\na\n  b\n```\n\n\
                    | Site | Count |\n|---|---|\n| Weir | 1 |\n| Weir | 2 |\n\n10^3 √(x)\n";
    assert_eq!(text("a.html", page), expected);
}

#[test]
fn a_page_is_decoded_like_other_text_and_a_range_gives_its_source() {
    // `iconv` leaves the declaration as it was.
    assert_eq!(text("a.html", "<html><meta charset=windows-1252><p>“café”"), "“café”\n");
    let wide: Vec<u8> = "\u{FEFF}<html><p>日本".encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(text("a.html", wide), "日本\n");
    assert_refused("a.html", b"<html><p>\xCF\xF0\xE8", "iconv");
    assert_eq!(read("a.html", b"<html>\n<p>Hi</p>\n</html>", Some((2, 2))).unwrap().text, "<p>Hi</p>\n");
}

#[test]
fn text_with_overstrikes_is_not_binary_wherever_its_characters_fall() {
    for padding in ["", "x"] {
        let manual = format!("{padding}{}{}", "N\x08N".repeat(400), "é".repeat(5000));
        assert_eq!(text("manual", &manual), manual);
    }
}
