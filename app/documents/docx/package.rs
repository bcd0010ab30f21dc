//! Reads the XML parts of a Word document's ZIP archive, and follows the relationships between them.

use std::collections::HashMap;
use std::fmt::Display;
use std::io::{Cursor, Read};

use sconce_session::format;
use zip::ZipArchive;
use zip::result::ZipError;

use super::{attribute, children};
use crate::documents::{Failure, formats};
use crate::files;

/// The most bytes of XML that are unpacked from one document. Pictures are never unpacked.
const XML_LIMIT: u64 = 100_000_000;

pub struct Package<'a> {
    bytes: &'a [u8],
    archive: ZipArchive<Cursor<&'a [u8]>>,
    unpacked: u64,
}

pub struct Part {
    path: String,
    xml: String,
    relations: Vec<Relation>,
}

struct Relation {
    id: String,
    /// The last word of its type, such as `styles` or `hyperlink`.
    kind: String,
    target: String,
}

pub fn damaged(cause: impl Display) -> Failure {
    Failure::Damaged(format!("it is a damaged Word document: {cause}"))
}

impl Part {
    /// The parser refuses a DTD, so no entity can expand or name a file.
    pub fn parse(&self) -> Result<roxmltree::Document<'_>, Failure> {
        parse(&self.path, &self.xml)
    }

    /// The addresses of its links, by their ids.
    pub fn links(&self) -> HashMap<String, String> {
        let links = self.relations.iter().filter(|relation| relation.kind == "hyperlink");
        links.map(|link| (link.id.clone(), link.target.clone())).collect()
    }
}

fn parse<'x>(path: &str, xml: &'x str) -> Result<roxmltree::Document<'x>, Failure> {
    roxmltree::Document::parse(xml).map_err(|error| damaged(format!("{path} is not valid XML ({error})")))
}

impl<'a> Package<'a> {
    pub fn open(bytes: &'a [u8]) -> Result<Self, Failure> {
        match ZipArchive::new(Cursor::new(bytes)) {
            Ok(archive) => Ok(Self { bytes, archive, unpacked: 0 }),
            Err(_) if formats::contains(bytes, b"word/") || formats::contains(bytes, b"[Content_Types]") => {
                Err(damaged("the end of its ZIP archive is missing or broken"))
            }
            Err(_) => Err(formats::name_zip(bytes)),
        }
    }

    pub fn main_part(&mut self) -> Result<Part, Failure> {
        let main = self.relations("")?.into_iter().find(|relation| relation.kind == "officeDocument");
        let path = main.map_or_else(|| "word/document.xml".to_owned(), |main| resolve("", &main.target));
        match self.part(&path)? {
            Some(part)
                if part.xml.contains("wordprocessingml") && !path.starts_with("xl/") && !path.starts_with("ppt/") =>
            {
                Ok(part)
            }
            None if formats::contains(self.bytes, b"word/styles") => Err(damaged(format!("{path} is missing"))),
            _ => Err(formats::name_zip(self.bytes)),
        }
    }

    /// The parts of these kinds that `part` refers to.
    pub fn related(&mut self, part: &Part, kinds: &[&str]) -> Result<Vec<Part>, Failure> {
        let mut parts = Vec::new();
        for kind in kinds {
            for relation in part.relations.iter().filter(|relation| relation.kind == *kind) {
                parts.extend(self.part(&resolve(&part.path, &relation.target))?);
            }
        }
        Ok(parts)
    }

    fn part(&mut self, path: &str) -> Result<Option<Part>, Failure> {
        let Some(xml) = self.unpack(path)? else { return Ok(None) };
        Ok(Some(Part { path: path.to_owned(), xml, relations: self.relations(path)? }))
    }

    fn relations(&mut self, path: &str) -> Result<Vec<Relation>, Failure> {
        let (folder, file) = path.split_at(path.rfind('/').map_or(0, |slash| slash + 1));
        let path = format!("{folder}_rels/{file}.rels");
        let Some(xml) = self.unpack(&path)? else { return Ok(Vec::new()) };
        let tree = parse(&path, &xml)?;
        let relations = children(tree.root_element(), "Relationship").filter_map(|node| {
            Some(Relation {
                id: attribute(node, "Id")?.to_owned(),
                kind: attribute(node, "Type")?.rsplit('/').next()?.to_owned(),
                target: attribute(node, "Target")?.to_owned(),
            })
        });
        Ok(relations.collect())
    }

    fn unpack(&mut self, path: &str) -> Result<Option<String>, Failure> {
        let file = match self.archive.by_name(path) {
            Ok(file) => file,
            Err(ZipError::FileNotFound) => return Ok(None),
            Err(ZipError::UnsupportedArchive(ZipError::PASSWORD_REQUIRED)) => {
                return Err(Failure::Encrypted("it is an encrypted ZIP archive".to_owned()));
            }
            Err(error) => return Err(damaged(format!("{path} cannot be unpacked ({error})"))),
        };
        let too_large =
            || Failure::TooLarge(format!("unpacked, its XML is over the limit of {}", format::bytes(XML_LIMIT)));
        let allowed = XML_LIMIT - self.unpacked;
        if file.size() > allowed {
            return Err(too_large());
        }
        // The size that the archive states may be false.
        let mut bytes = Vec::new();
        let read = file.take(allowed + 1).read_to_end(&mut bytes);
        let length = read.map_err(|error| damaged(format!("{path} cannot be unpacked ({error})")))? as u64;
        if length > allowed {
            return Err(too_large());
        }
        self.unpacked += length;
        files::decode(&bytes).map(Some).map_err(|_| damaged(format!("{path} is not valid text")))
    }
}

/// The path in the archive that `target` means in the part at `source`.
fn resolve(source: &str, target: &str) -> String {
    let mut steps: Vec<_> = if target.starts_with('/') { Vec::new() } else { source.split('/').collect() };
    steps.pop();
    for step in target.split('/') {
        match step {
            "" | "." => {}
            ".." => drop(steps.pop()),
            _ => steps.push(step),
        }
    }
    steps.join("/")
}
