-- A store of format 2. Never edit it: every later release must read it as format-2.json says.
PRAGMA user_version = 2;
BEGIN TRANSACTION;
CREATE TABLE conversations (
            id INTEGER PRIMARY KEY AUTOINCREMENT,
            title TEXT NOT NULL,
            model TEXT NOT NULL,
            system TEXT NOT NULL,
            options TEXT NOT NULL,
            created REAL NOT NULL,
            updated REAL NOT NULL
        , renamed INTEGER NOT NULL DEFAULT 0, tip INTEGER NOT NULL DEFAULT 0, revision INTEGER NOT NULL DEFAULT 1);
INSERT INTO "conversations" VALUES(1,'Où est le café? 東京','glm-4.7-flash','Be brief.','{"temperature": 0.2, "stop": ["END"], "think": true}',1.79889803850065731994e+09,1.79905836425523924827e+09,0,8,3);
INSERT INTO "conversations" VALUES(3,'Renamed','/models/my model.gguf','','{}',1.79889803850402259831e+09,1.79889803850402259831e+09,1,6,1);
CREATE TABLE messages (
            id INTEGER PRIMARY KEY AUTOINCREMENT,
            conversation INTEGER NOT NULL REFERENCES conversations ON DELETE CASCADE,
            role TEXT NOT NULL,
            content TEXT NOT NULL,
            reasoning TEXT NOT NULL,
            model TEXT NOT NULL,
            finish_reason TEXT,
            stats TEXT,
            notices TEXT NOT NULL,
            created REAL NOT NULL
        , attachments TEXT NOT NULL DEFAULT '[]', parent INTEGER NOT NULL DEFAULT 0, writer INTEGER, revision INTEGER NOT NULL DEFAULT 1);
INSERT INTO "messages" VALUES(1,1,'user','Où est le café? 東京','','',NULL,NULL,'[]',1.79889803850065731994e+09,'[]',0,NULL,1);
INSERT INTO "messages" VALUES(2,1,'assistant','It''s **there**:
```sh
cd café
```','They ask ''where''.','glm-4.7-flash','stop','{"prompt_tokens": 21, "cached_tokens": 8, "reply_tokens": 12, "drafted_tokens": 3, "first_token_seconds": 0.25, "decode_seconds": 0.5}','[]',1.79889803850065731994e+09,'[]',1,NULL,1);
INSERT INTO "messages" VALUES(3,1,'user','More','','',NULL,NULL,'[]',1.79889803850065731994e+09,'[]',2,NULL,1);
INSERT INTO "messages" VALUES(4,1,'assistant','Well,','','phi3','cancelled','{"prompt_tokens": 40, "cached_tokens": 33, "reply_tokens": 2, "drafted_tokens": 0, "first_token_seconds": 0.125, "decode_seconds": 0.0625}','["Left out the 2 oldest messages."]',1.79889803850065731994e+09,'[]',3,NULL,1);
INSERT INTO "messages" VALUES(6,3,'user','A question with no reply','','',NULL,NULL,'[]',1.79889803850402259831e+09,'[]',0,NULL,1);
INSERT INTO "messages" VALUES(7,1,'user','Read it','','',NULL,NULL,'[]',1799058364.25281,'[{"name": "notes.md", "text": "naïve\n"}]',2,NULL,2);
INSERT INTO "messages" VALUES(8,1,'assistant','It sa','','phi3','interrupted','{"prompt_tokens": 50, "cached_tokens": 33, "reply_tokens": 2, "drafted_tokens": 0, "first_token_seconds": 0.125, "decode_seconds": 0.0625}','[]',1.79905836425519490245e+09,'[]',7,4194305,3);
CREATE TABLE search (
            conversation INTEGER NOT NULL REFERENCES conversations ON DELETE CASCADE,
            message INTEGER NOT NULL,
            words TEXT NOT NULL,
            UNIQUE (conversation, message)
        );
INSERT INTO "search" VALUES(3,0,'renamed');
INSERT INTO "search" VALUES(1,1,'ou est le cafe? 東京');
INSERT INTO "search" VALUES(1,2,'it''s **there**: ```sh cd cafe ```');
INSERT INTO "search" VALUES(1,3,'more');
INSERT INTO "search" VALUES(1,4,'well,');
INSERT INTO "search" VALUES(3,6,'a question with no reply');
INSERT INTO "search" VALUES(1,7,'notes.md: ``` naive read it');
INSERT INTO "search" VALUES(1,8,'it sa');
INSERT INTO "search" VALUES(1,0,'ou est le cafe? 東京');
CREATE INDEX conversations_by_time ON conversations (updated);
CREATE INDEX messages_by_revision ON messages (conversation, revision);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('conversations',3);
INSERT INTO "sqlite_sequence" VALUES('messages',8);
COMMIT;
