// Prints the JSON schema that Zod 4 writes for each type here, as the one field of an object.
// With zod installed: node types.mjs > schemas.json
import { z } from "zod";

const Category = z.object({
  name: z.string(),
  get children() {
    return z.array(Category).max(2);
  },
});
const Cat = z.object({ kind: z.literal("cat"), lives: z.int().min(1).max(9) });
const Dog = z.object({ kind: z.literal("dog"), barks: z.boolean() });
const colour = z.enum(["red", "grün"]);

const types = {
  string: z.string(),
  stringOfLength: z.string().min(2).max(5),
  regex: z.string().regex(/^[A-Z]{2}-\d{3}\/\w+$/),
  startsWith: z.string().startsWith("a.b"),
  startsAndEndsWith: z.string().startsWith("<").endsWith(">"),
  includes: z.string().includes("@"),
  lowercase: z.string().lowercase(),
  email: z.email(),
  url: z.url(),
  uuid: z.uuid(),
  uuidv7: z.uuidv7(),
  guid: z.guid(),
  nanoid: z.nanoid(),
  cuid2: z.cuid2(),
  ulid: z.ulid(),
  emoji: z.emoji(),
  base64: z.base64(),
  base64url: z.base64url(),
  hex: z.hex(),
  jwt: z.jwt(),
  e164: z.e164(),
  hostname: z.hostname(),
  ipv4: z.ipv4(),
  ipv6: z.ipv6(),
  cidrv4: z.cidrv4(),
  date: z.iso.date(),
  time: z.iso.time(),
  datetime: z.iso.datetime(),
  localDatetime: z.iso.datetime({ local: true }),
  duration: z.iso.duration(),
  templateLiteral: z.templateLiteral([z.int(), z.enum(["px", "em"])]),
  password: z.string().regex(/^(?=.*[A-Z])(?=.*\d).{8,}$/),
  doubledLetter: z.string().regex(/^(\w)\1$/),
  number: z.number(),
  positive: z.number().positive(),
  fraction: z.number().gt(0).lt(1),
  multipleOf: z.int().multipleOf(5),
  int: z.int(),
  int32: z.int32(),
  uint32: z.uint32(),
  float32: z.float32(),
  float64: z.float64(),
  boolean: z.boolean(),
  null: z.null(),
  unknown: z.unknown(),
  literal: z.literal(42),
  literals: z.literal(["a", 1, null]),
  enum: colour,
  optional: z.string().optional(),
  optionalNever: z.never().optional(),
  nullable: z.int().nullable(),
  default: z.string().default("none").describe("A note"),
  array: z.array(z.number()).min(1).max(3),
  tuple: z.tuple([z.string(), z.int()]),
  tupleWithRest: z.tuple([z.string()], z.boolean()),
  record: z.record(z.string(), z.int()),
  recordByEnum: z.record(colour, z.boolean()),
  partialRecord: z.partialRecord(colour, z.boolean()),
  recordByPattern: z.record(z.string().regex(/^[a-z]{2}$/), z.boolean()),
  recordByUuid: z.record(z.uuid(), z.boolean()),
  union: z.union([z.string(), z.int()]),
  discriminatedUnion: z.discriminatedUnion("kind", [Cat, Dog]),
  intersection: z.intersection(z.looseObject({ a: z.int() }), z.looseObject({ b: z.boolean() })),
  looseObject: z.looseObject({ a: z.int() }),
  catchall: z.object({ a: z.int() }).catchall(z.boolean()),
  partial: Cat.partial(),
  readonly: z.array(z.boolean()).readonly(),
  recursive: Category,
  json: z.json(),
};

const lines = Object.entries(types).map(
  ([name, type]) => `${JSON.stringify(name)}: ${JSON.stringify(z.toJSONSchema(z.object({ value: type })))}`,
);
console.log(`{\n${lines.join(",\n")}\n}`);
