#nullable enable
using System;
using System.Collections;
using System.Collections.Generic;
using System.ComponentModel;
using System.Linq;
using System.Reflection;

namespace LibEngine
{
    /// <summary>
    /// Derives shapes by reflection. It generates no code and makes no generic types, as IL2CPP can do neither.
    /// </summary>
    internal sealed class ShapeBuilder
    {
        const int MaxDepth = 32;

        // The types whose members are being derived. One that is met again goes into the schema's $defs.
        readonly HashSet<Type> open = new();
        readonly Dictionary<Type, string> recursiveNames = new();
        readonly Dictionary<Type, Shape> recursiveShapes = new();

        ShapeBuilder() { }

        public static Shape ForType(Type type)
        {
            var builder = new ShapeBuilder();
            return builder.WithDefinitions(builder.ShapeOf(type, type.Name));
        }

        /// <summary>The shape's value is an array with an argument for each parameter.</summary>
        public static Shape ForParameters(IEnumerable<ParameterInfo> parameters, string function)
        {
            var builder = new ShapeBuilder();
            return builder.WithDefinitions(builder.Members(parameters.Select(Member.Of).ToArray(), function));
        }

        static NotSupportedException Unsupported(Type type, string place, string why) =>
            new NotSupportedException($"{place}: {type} has no JSON schema, as {why}");

        static ConstructorInfo? ConstructorOf(Type type, string place)
        {
            var all = type.GetConstructors();
            var chosen = all.Length == 1 ? all[0] : all.FirstOrDefault(each => each.GetParameters().Length == 0);
            if (chosen != null || type.IsValueType) return chosen;
            throw Unsupported(type, place, "it needs a public constructor that is its only one or takes nothing");
        }

        Shape WithDefinitions(Shape root)
        {
            var definitions = recursiveNames.ToDictionary(each => each.Value, each => recursiveShapes[each.Key].Schema);
            if (definitions.Count > 0) root.Schema["$defs"] = definitions;
            return root;
        }

        /// <summary>`place` tells the programmer where a type that cannot be used is.</summary>
        Shape ShapeOf(Type type, string place)
        {
            if (Nullable.GetUnderlyingType(type) is Type inner) return ShapeOf(inner, place).OrNull();
            if (Scalars.ShapeOf(type) is Shape scalar) return scalar;
            if (type.IsSZArray) return List(type, type.GetElementType(), place);
            var generic = type.IsGenericType ? type.GetGenericTypeDefinition() : null;
            var arguments = type.GenericTypeArguments;
            if (generic == typeof(Dictionary<,>) && arguments[0] == typeof(string))
                return Map(type, arguments[1], place);
            bool takesArray =
                type.IsInterface && arguments.Length == 1 && type.IsAssignableFrom(arguments[0].MakeArrayType());
            if (generic == typeof(List<>) || takesArray) return List(type, arguments[0], place);
            if (typeof(IEnumerable).IsAssignableFrom(type))
                throw Unsupported(type, place, "it is not an array, a List or a Dictionary with string keys");
            if (type.IsAbstract || type.IsByRef || type.IsPointer || type.Namespace == "System")
                throw Unsupported(type, place, "it is not a plain class, record or struct");
            return Object(type, place);
        }

        Shape List(Type type, Type itemType, string place)
        {
            var item = ShapeOf(itemType, place);
            return new Shape(new() { ["type"] = "array", ["items"] = item.Schema }, (json, path) =>
            {
                var given = Shape.Expect<List<object?>>(json, path, "an array");
                var array = Array.CreateInstance(itemType, given.Count);
                for (int i = 0; i < given.Count; i++) array.SetValue(item.Read(given[i], $"{path}/{i}"), i);
                if (type.IsInstanceOfType(array)) return array;
                var list = (IList)Activator.CreateInstance(type);
                foreach (object? value in array) list.Add(value);
                return list;
            });
        }

        Shape Map(Type type, Type valueType, string place)
        {
            var value = ShapeOf(valueType, place);
            return new Shape(new() { ["type"] = "object", ["additionalProperties"] = value.Schema }, (json, path) =>
            {
                var map = (IDictionary)Activator.CreateInstance(type);
                foreach (var (key, given) in Shape.Expect<Dictionary<string, object?>>(json, path, "an object"))
                    map[key] = value.Read(given, $"{path}/{key}");
                return map;
            });
        }

        Shape Object(Type type, string place)
        {
            if (recursiveNames.ContainsKey(type) || !open.Add(type)) return Reference(type);
            if (open.Count > MaxDepth) throw Unsupported(type, place, $"it is nested more than {MaxDepth} deep");
            var constructor = ConstructorOf(type, place);
            var (arguments, settable) = Member.Of(type, constructor);
            if (arguments.Length + settable.Length == 0)
                throw Unsupported(type, place, "it has no public member to set, or a linker has stripped them");
            var members = Members(arguments.Concat(settable).ToArray(), type.Name);
            if (type.GetCustomAttribute<DescriptionAttribute>() is { } description)
                members.Schema["description"] = description.Description;
            open.Remove(type);

            object Create(object?[] values)
            {
                object made = constructor?.Invoke(values.Take(arguments.Length).ToArray())
                    ?? Activator.CreateInstance(type);
                for (int i = 0; i < settable.Length; i++) settable[i].Set(made, values[arguments.Length + i]);
                return made;
            }
            var shape = new Shape(members.Schema, (json, path) =>
            {
                var values = (object?[])members.Read(json, path)!;
                // A type refuses a value by throwing from its constructor or a setter.
                try { return Member.Unwrapped(() => Create(values)); }
                catch (Exception refusal) { throw Shape.Misfit(path, refusal.Message, refusal); }
            });
            if (!recursiveNames.ContainsKey(type)) return shape;
            recursiveShapes[type] = shape;
            return Reference(type);
        }

        Shape Reference(Type type)
        {
            recursiveNames.TryAdd(type, $"Type{recursiveNames.Count + 1}");
            return new Shape(
                new() { ["$ref"] = $"#/$defs/{recursiveNames[type]}" },
                (json, path) => recursiveShapes[type].Read(json, path));
        }

        Shape Members(Member[] members, string owner)
        {
            var shapes = Array.ConvertAll(members, member => ShapeOf(member, $"{owner}.{member.Key}"));
            string[] keys = Array.ConvertAll(members, member => member.Key);
            var properties = new Dictionary<string, object?>();
            for (int i = 0; i < keys.Length; i++)
            {
                if (!properties.TryAdd(keys[i], shapes[i].Schema))
                    throw new NotSupportedException($"{owner} has two members with the key {keys[i]}");
            }
            var schema = Shape.SchemaOf("object");
            schema["properties"] = properties;
            schema["required"] = keys.Where((_, i) => !members[i].IsOptional).ToArray();
            schema["additionalProperties"] = false;
            return new Shape(schema, (json, path) =>
            {
                var given = Shape.Expect<Dictionary<string, object?>>(json, path, "an object");
                var values = new object?[members.Length];
                for (int i = 0; i < values.Length; i++)
                {
                    if (given.TryGetValue(keys[i], out object? value))
                        values[i] = shapes[i].Read(value, $"{path}/{keys[i]}");
                    else if (members[i].IsOptional) values[i] = members[i].Default;
                    else throw Shape.Misfit(path, $"{keys[i]} is missing");
                }
                return values;
            });
        }

        Shape ShapeOf(Member member, string place)
        {
            var inner = Nullable.GetUnderlyingType(member.Type);
            var shape = ShapeOf(inner ?? member.Type, place);
            member.Attribute<LimitAttribute>()?.AddTo(shape.Schema, place);
            if (inner != null || member.IsNullableReference) shape = shape.OrNull();
            if (member.Attribute<DescriptionAttribute>() is { } description)
                shape.Schema["description"] = description.Description;
            return shape;
        }
    }
}
