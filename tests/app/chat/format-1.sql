-- A store of format 1. Never edit it: every later release must read it as format-1.json says.
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE conversations (
            id INTEGER PRIMARY KEY AUTOINCREMENT,
            title TEXT NOT NULL,
            model TEXT NOT NULL,
            system TEXT NOT NULL,
            options TEXT NOT NULL,
            created REAL NOT NULL,
            updated REAL NOT NULL
        );
INSERT INTO "conversations" VALUES(1,'Où est le café? 東京','glm-4.7-flash','Be brief.','{"temperature": 0.2, "stop": ["END"], "think": true}',1.79889803850065731994e+09,1.79889803850065731994e+09);
INSERT INTO "conversations" VALUES(3,'Renamed','/models/my model.gguf','','{}',1.79889803850402259831e+09,1.79889803850402259831e+09);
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
        );
INSERT INTO "messages" VALUES(1,1,'user','Où est le café? 東京','','',NULL,NULL,'[]',1.79889803850065731994e+09);
INSERT INTO "messages" VALUES(2,1,'assistant','It''s **there**:
```sh
cd café
```','They ask ''where''.','glm-4.7-flash','stop','{"prompt_tokens": 21, "cached_tokens": 8, "reply_tokens": 12, "drafted_tokens": 3, "first_token_seconds": 0.25, "decode_seconds": 0.5}','[]',1.79889803850065731994e+09);
INSERT INTO "messages" VALUES(3,1,'user','More','','',NULL,NULL,'[]',1.79889803850065731994e+09);
INSERT INTO "messages" VALUES(4,1,'assistant','Well,','','phi3','cancelled','{"prompt_tokens": 40, "cached_tokens": 33, "reply_tokens": 2, "drafted_tokens": 0, "first_token_seconds": 0.125, "decode_seconds": 0.0625}','["Left out the 2 oldest messages."]',1.79889803850065731994e+09);
INSERT INTO "messages" VALUES(6,3,'user','A question with no reply','','',NULL,NULL,'[]',1.79889803850402259831e+09);
CREATE TABLE search (
            conversation INTEGER PRIMARY KEY REFERENCES conversations ON DELETE CASCADE,
            words TEXT NOT NULL
        );
INSERT INTO "search" VALUES(1,'ou est le cafe? 東京 it''s **there**: ```sh cd cafe ``` more well,');
INSERT INTO "search" VALUES(3,'renamed a question with no reply');
CREATE INDEX conversations_by_time ON conversations (updated);
CREATE INDEX messages_by_conversation ON messages (conversation);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('conversations',3);
INSERT INTO "sqlite_sequence" VALUES('messages',6);
COMMIT;
