-- Format 3 holds the files of pictures. A turn's JSON names a picture by its SHA-256, and each file is stored once.

CREATE TABLE pictures (sha256 BLOB NOT NULL UNIQUE, file BLOB NOT NULL);

CREATE TABLE picture_uses (
    conversation INTEGER NOT NULL,
    turn INTEGER NOT NULL,
    sha256 BLOB NOT NULL,
    PRIMARY KEY (conversation, turn, sha256)
);

CREATE INDEX uses_of_picture ON picture_uses (sha256);

CREATE TRIGGER turn_with_pictures_removed AFTER DELETE ON turns BEGIN
    DELETE FROM picture_uses WHERE conversation = old.conversation AND turn = old.id;
END;

CREATE TRIGGER picture_unused AFTER DELETE ON picture_uses BEGIN
    DELETE FROM pictures WHERE sha256 = old.sha256 AND NOT EXISTS (SELECT 1 FROM picture_uses WHERE sha256 = old.sha256);
END;
