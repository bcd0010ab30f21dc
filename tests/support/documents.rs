//! Builds small PDFs and Word documents.

use std::io::{Cursor, Write};

use zip::ZipWriter;
use zip::write::SimpleFileOptions;

/// A PDF with the lines of each text on a page of its own. The text may use ASCII and Latin-1.
pub fn pdf(pages: &[&str]) -> Vec<u8> {
    let draw = |page: &&str| -> String {
        page.lines().enumerate().map(|(row, line)| text_at(72.0, 740.0 - 14.0 * row as f32, 11.0, line)).collect()
    };
    drawn_pdf(&pages.iter().map(draw).collect::<Vec<_>>(), "")
}

/// The operators that show `text` in Helvetica. Positions are in points from the page's lower left corner.
pub fn text_at(x: f32, y: f32, size: f32, text: &str) -> String {
    let codes: String = text.chars().map(|c| format!("{:02X}", u8::try_from(c).expect("it is Latin-1"))).collect();
    format!("BT /F1 {size} Tf {x} {y} Td <{codes}> Tj ET\n")
}

/// The operators that fill a page with a picture, as in a scan.
pub const SCAN: &str = "q 612 0 0 792 0 0 cm BI /W 1 /H 1 /BPC 8 /CS /G /F /AHx ID 80> EI Q\n";

/// A PDF of Letter pages with these content streams. `entries` are added to each page's dictionary. The font `F1` is
/// Helvetica, `F2` is Courier, and `F3` has no Unicode for the letters a to c.
pub fn drawn_pdf(contents: &[String], entries: &str) -> Vec<u8> {
    let font = |name: &str, encoding: &str| format!("<</Type/Font/Subtype/Type1/BaseFont/{name}/Encoding{encoding}>>");
    let kids: String = (0..contents.len()).map(|page| format!("{} 0 R ", 6 + 2 * page)).collect();
    let mut objects = vec![
        "<</Type/Catalog/Pages 2 0 R>>".to_owned(),
        format!("<</Type/Pages/Count {}/Kids[{kids}]>>", contents.len()),
        font("Helvetica", "/WinAnsiEncoding"),
        font("Courier", "/WinAnsiEncoding"),
        font("Helvetica", "<</Differences[97/g1/g2/g3]>>"),
    ];
    for content in contents {
        let resources = "/MediaBox[0 0 612 792]/Resources<</Font<</F1 3 0 R/F2 4 0 R/F3 5 0 R>>>>";
        objects.push(format!("<</Type/Page/Parent 2 0 R{resources}/Contents {} 0 R{entries}>>", objects.len() + 2));
        objects.push(format!("<</Length {}>>\nstream\n{content}\nendstream", content.len()));
    }
    let size = objects.len() + 1;
    let mut file = "%PDF-1.4\n".to_owned();
    let mut table = format!("xref\n0 {size}\n0000000000 65535 f \n");
    for (index, object) in objects.iter().enumerate() {
        table += &format!("{:010} 00000 n \n", file.len());
        file += &format!("{} 0 obj\n{object}\nendobj\n", index + 1);
    }
    format!("{file}{table}trailer\n<</Size {size}/Root 1 0 R>>\nstartxref\n{}\n%%EOF\n", file.len()).into_bytes()
}

/// A Word document with these paragraphs.
pub fn docx(paragraphs: &[&str]) -> Vec<u8> {
    let escaped = paragraphs.iter().map(|text| text.replace('&', "&amp;").replace('<', "&lt;"));
    docx_of(&escaped.map(|text| format!("<w:p>{}</w:p>", run(&text))).collect::<String>(), &[])
}

/// A run of text in WordprocessingML.
pub fn run(text: &str) -> String {
    format!(r#"<w:r><w:t xml:space="preserve">{text}</w:t></w:r>"#)
}

/// A Word document with this XML as its body. Each of `parts` is a name, such as `styles`, and the XML within that
/// part's root. The relationship `link` leads to `https://example.com/`.
pub fn docx_of(body: &str, parts: &[(&str, &str)]) -> Vec<u8> {
    const SCHEMAS: &str = "http://schemas.openxmlformats.org";
    let part = |root: &str, xml: &str| {
        format!(
            r#"<w:{root} xmlns:w="{SCHEMAS}/wordprocessingml/2006/main" xmlns:m="{SCHEMAS}/officeDocument/2006/math"
            xmlns:r="{SCHEMAS}/officeDocument/2006/relationships"
            xmlns:mc="{SCHEMAS}/markup-compatibility/2006">{xml}</w:{root}>"#
        )
    };
    let relation = |id: &str, kind: &str, target: &str| {
        format!(
            r#"<Relationship Id="{id}" Type="{SCHEMAS}/officeDocument/2006/relationships/{kind}" Target="{target}"/>"#
        )
    };
    let relations =
        |xml: String| format!(r#"<Relationships xmlns="{SCHEMAS}/package/2006/relationships">{xml}</Relationships>"#);
    let types = format!(
        r#"<Types xmlns="{SCHEMAS}/package/2006/content-types">
        <Default Extension="rels" ContentType="application/vnd.openxmlformats-package.relationships+xml"/>
        <Override PartName="/word/document.xml"
        ContentType="application/vnd.openxmlformats-officedocument.wordprocessingml.document.main+xml"/></Types>"#
    );
    let mut related = relation("link", "hyperlink", "https://example.com/");
    let mut files = vec![
        ("[Content_Types].xml".to_owned(), types),
        ("_rels/.rels".to_owned(), relations(relation("main", "officeDocument", "word/document.xml"))),
        ("word/document.xml".to_owned(), part("document", &format!("<w:body>{body}</w:body>"))),
    ];
    for (name, xml) in parts {
        related += &relation(name, name, &format!("{name}.xml"));
        files.push((format!("word/{name}.xml"), part(name, xml)));
    }
    files.push(("word/_rels/document.xml.rels".to_owned(), relations(related)));
    zip(&files)
}

/// A ZIP archive of files, each given by its name and its contents.
pub fn zip(files: &[(impl AsRef<str>, impl AsRef<[u8]>)]) -> Vec<u8> {
    let mut archive = ZipWriter::new(Cursor::new(Vec::new()));
    for (name, contents) in files {
        archive.start_file(name.as_ref(), SimpleFileOptions::default()).unwrap();
        archive.write_all(contents.as_ref()).unwrap();
    }
    archive.finish().unwrap().into_inner()
}
